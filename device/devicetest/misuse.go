package devicetest

import (
	"errors"
	"math"
	"strings"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/device/driver"
)

func errOf[T any](_ T, err error) error { return err }

func testMisuse(s *suite) {
	data := s.data(100)
	buf, host, stream := s.onDevice(data), s.onHost(s.data(100)), s.stream()
	for _, tc := range []struct {
		err  error
		want string
	}{
		{errOf(s.dev.Alloc(-1)), "negative"},
		{errOf(s.dev.AllocHost(-1)), "negative"},
		{errOf(buf.Slice(50, 51)), "do not fit"},
		{errOf(buf.Slice(-1, 1)), "do not fit"},
		{errOf(buf.Slice(1, math.MaxInt)), "do not fit"},
		{s.slice(buf, 0, 100).Free(), "freeing a slice"},
		{s.dev.Upload(buf, make([]byte, 101)), "the buffer only 100"},
		{s.dev.Download(make([]byte, 101), buf), "the buffer only 100"},
		{s.dev.Upload(nil, data), "no buffer"},
		{stream.Copy(buf, nil), "no buffer"},
		{stream.Copy(buf, s.slice(host, 0, 99)), "99 bytes"},
		{stream.Copy(s.slice(buf, 0, 60), s.slice(buf, 40, 60)), "overlap"},
		{stream.Copy(s.slice(host, 0, 50), s.slice(host, 50, 50)), "host memory"},
		{stream.Submit(0, nil), "direction"},
		{stream.Submit(driver.HostToDevice, []driver.Copy{{Dst: buf.Addr(), Src: host.Addr()}}), "empty"},
		{stream.Submit(driver.HostToDevice, []driver.Copy{{Dst: buf.Addr(), Src: host.Addr(), Size: 8, Rows: 2, DstPitch: 4, SrcPitch: 8}}), "overlap"},
		{stream.Record(nil), "no event"},
		{stream.Wait(nil), "no event"},
		{buf.UsedBy(nil), "no stream"},
	} {
		if tc.err == nil || !strings.Contains(tc.err.Error(), tc.want) {
			s.Errorf("got %v, want an error with %q", tc.err, tc.want)
		}
	}
	if _, err := s.dev.Wrap(0, 100); err == nil {
		s.Error("a null address was wrapped")
	}
	s.check(stream.Synchronize())
	s.expect("a buffer after refused calls", buf, data)
}

func testUseAfterRelease(s *suite) {
	buf, live, stream, event := s.onDevice(s.data(100)), s.onHost(s.data(100)), s.stream(), s.event()
	part := s.slice(buf, 0, 100)
	s.check(buf.Free())
	s.onDevice(s.data(100)) // its memory may be in use again
	s.refused(device.ErrFreed, map[string]error{
		"Free": buf.Free(), "Slice": errOf(buf.Slice(0, 1)), "Retain": buf.Retain(), "UsedBy": buf.UsedBy(stream),
		"Upload": s.dev.Upload(buf, []byte{1}), "Download of a slice": s.dev.Download([]byte{1}, part), "Copy": stream.Copy(live, buf),
	})
	if buf.Bytes() != nil {
		s.Error("a freed buffer still gives out its bytes")
	}

	s.check(event.Close())
	s.refused(device.ErrClosed, map[string]error{
		"Query": errOf(event.Query()), "Event.Synchronize": event.Synchronize(), "Record": stream.Record(event), "Wait": stream.Wait(event),
	})

	buf = s.onDevice(s.data(100))
	s.check(stream.Close())
	s.refused(device.ErrClosed, map[string]error{
		"Copy": stream.Copy(live, buf), "Stream.Synchronize": stream.Synchronize(), "Record": stream.Record(s.event()),
	})

	handle, err := s.dev.Dup()
	s.check(err)
	s.check(handle.Close())
	s.refused(device.ErrClosed, map[string]error{
		"Alloc": errOf(handle.Alloc(1)), "AllocHost": errOf(handle.AllocHost(1)), "Upload": handle.Upload(buf, []byte{1}),
		"NewStream": errOf(handle.NewStream()), "NewEvent": errOf(handle.NewEvent()), "Device.Synchronize": handle.Synchronize(),
	})
	s.check(errors.Join(event.Close(), stream.Close(), handle.Close(), s.dev.Synchronize()))
}

func (s *suite) refused(want error, calls map[string]error) {
	s.Helper()
	for call, err := range calls {
		if !errors.Is(err, want) {
			s.Errorf("%s: got %v, want an error that matches %q", call, err, want)
		}
	}
}
