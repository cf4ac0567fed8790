package device

import (
	"errors"
	"slices"
)

// A fence keeps a freed extent from reuse until a stream has passed the free.
// Its event is closed only once complete, so a closed one counts as passed.
type fence struct {
	stream *Stream
	event  *Event
	extent *extent // nil in the fence that a wrapped stream leaves at its Close
}

// UsedBy declares that work queued on s, now or at any time before the buffer is
// freed, uses its memory. That memory is then not reused or released until s has
// passed the Free. [Stream.Copy] declares this itself; call UsedBy for kernels,
// for [Stream.Run] and for [Stream.Submit].
func (b *Buffer) UsedBy(s *Stream) error {
	return s.doWith("declaring a buffer's use", []*Buffer{b}, func() error {
		b.block.usedBy(s)
		return nil
	})
}

func (b *block) usedBy(s *Stream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if l := b.lease; !slices.Contains(l.streams, s) {
		// A long-lived block would otherwise collect every stream that ever was.
		l.streams = append(slices.DeleteFunc(l.streams, func(s *Stream) bool { return s.drained.Load() }), s)
		s.hadMemory.Store(true)
	}
}

// mark returns an event that stands for the stream's work so far. It returns nil
// if that work is over, which it makes so when it cannot record an event.
func (s *Stream) mark() (*Event, error) {
	if !s.gate.enter() {
		err := s.Close() // waits for the Close that is under way
		return s.parting, err
	}
	defer s.gate.leave()
	return s.recordOrDrain()
}

func (s *Stream) recordOrDrain() (*Event, error) {
	drv, err := s.core.drv.NewEvent()
	if err != nil {
		return nil, s.drv.Synchronize()
	}
	if err := s.drv.Record(drv); err != nil {
		return nil, errors.Join(s.drv.Synchronize(), drv.Close())
	}
	return add(s.core, s.core.events, &Event{core: s.core, drv: drv}), nil
}

// part marks where a wrapped stream stands as it is closed. Its work goes on,
// and may use buffers that are freed later.
func (s *Stream) part() (err error) {
	if s.parting, err = s.recordOrDrain(); s.parting != nil {
		a := s.core.memory
		a.mu.Lock()
		defer a.mu.Unlock()
		a.collect()
		a.fences[s] = append(a.fences[s], fence{stream: s, event: s.parting})
	}
	return err
}

// collect recycles the extents whose streams have passed. An event that cannot be
// queried has not passed; awaitFences reports why.
func (a *allocator) collect() {
	for s, queue := range a.fences {
		for ; len(queue) > 0; queue = queue[1:] {
			f := queue[0]
			if passed, err := f.event.Query(); !errors.Is(err, ErrClosed) && (!passed || err != nil) {
				break
			}
			_ = f.event.Close() // the memory is safe to reuse either way, and nobody waits to hear
			if e := f.extent; e != nil {
				if e.fences--; e.fences == 0 {
					a.recycle(e)
				}
			}
		}
		if a.fences[s] = queue; len(queue) == 0 {
			delete(a.fences, s)
		}
	}
}

// awaitFences blocks until the streams have passed every free so far.
func (a *allocator) awaitFences() (err error) {
	var events []*Event
	a.mu.Lock()
	for _, queue := range a.fences {
		for _, f := range queue {
			events = append(events, f.event)
		}
	}
	a.mu.Unlock()
	for _, e := range events {
		if failed := e.await(); err == nil {
			err = failed
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.collect()
	return err
}

// await is Synchronize for a fence's event.
func (e *Event) await() error {
	if err := e.Synchronize(); !errors.Is(err, ErrClosed) {
		return err
	}
	return nil
}
