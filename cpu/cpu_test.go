package cpu_test

import (
	"bytes"
	"errors"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"unsafe"

	"github.com/google/go-cmp/cmp"

	"github.com/offstage-go/offstage/cpu"
)

func TestStreamsAreOrderedAndAsynchronous(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var first, second cpu.Stream
		var copied cpu.Event
		a, b, c := []byte("old"), make([]byte, 3), make([]byte, 3)
		release := make(chan struct{})
		first.Run(func() { <-release; copy(a, "new") })
		if err := first.Copy(cpu.Copy{Dst: b, Src: a}); err != nil {
			t.Fatal(err)
		}
		first.Record(&copied)
		second.Wait(&copied)
		if err := second.Copy(cpu.Copy{Dst: c, Src: b}); err != nil {
			t.Fatal(err)
		}
		if synctest.Wait(); copied.Query() {
			t.Fatal("the event is complete before its work")
		}
		new(cpu.Stream).Record(&copied) // the wait keeps its meaning
		synctest.Wait()
		close(release)
		second.Synchronize()
		if diff := cmp.Diff("new", string(c)); diff != "" {
			t.Error(diff)
		}
	})
}

func TestCopyRefusesUnequalLengths(t *testing.T) {
	if err := new(cpu.Stream).Copy(cpu.Copy{Dst: make([]byte, 2), Src: make([]byte, 3)}); err == nil {
		t.Error("no error")
	}
}

func TestAllocIsAlignedAndResident(t *testing.T) {
	page := os.Getpagesize()
	for _, size := range []int{1, 3 * page, 9<<20 + 1} {
		mem, err := cpu.Alloc(size)
		if err != nil {
			t.Fatal(err)
		}
		present := make([]byte, (size+page-1)/page)
		// This fails for an address that is not on a page.
		_, _, errno := syscall.Syscall(syscall.SYS_MINCORE, uintptr(unsafe.Pointer(&mem[0])), uintptr(size), uintptr(unsafe.Pointer(&present[0])))
		if errno != 0 || len(mem) != size || bytes.Contains(present, []byte{0}) {
			t.Errorf("%d bytes: got %d, errno %d, absent pages %d", size, len(mem), errno, bytes.Count(present, []byte{0}))
		}
		if err := cpu.Free(mem); err != nil {
			t.Error(err)
		}
	}
	if _, err := cpu.Alloc(1 << 60); !errors.Is(err, syscall.ENOMEM) {
		t.Errorf("an exbibyte: %v", err)
	}
	if _, err := cpu.Alloc(0); err == nil {
		t.Error("no error for 0 bytes")
	}
}
