//go:build xpu

package levelzero

// #cgo noescape oz_append_copies
// #cgo nocallback oz_append_copies
// #include "binding.h"
import "C"

import (
	"cmp"
	"fmt"
	"unsafe"
)

// A Copy moves Size > 0 bytes from the address Src to the address Dst, each in
// device or host memory. With Rows > 1 it moves that many runs of Size bytes,
// which start SrcPitch and DstPitch bytes apart; both pitches are then at least
// Size. Each end lies within one allocation.
type Copy struct {
	Dst, Src           uintptr
	Size               int
	Rows               int
	DstPitch, SrcPitch int
}

// C reads a slice of Copy in place, so this compiles only if the sizes agree.
var _ [unsafe.Sizeof(Copy{})]byte = [C.sizeof_oz_copy]byte{}

// Copy queues copies with one call into C. They may run in any order among
// themselves, so no destination may overlap another range of the call. After an
// error, some of them may have been queued.
//
// A copy of rows is one driver call, unless a pitch is 256 KiB or more (32 KiB on an
// integrated GPU) or it reaches past the first 4 GiB of an allocation. Those rows
// take a call each.
//
// Host memory must stay valid and in place until the copies are complete: pin Go
// memory with a runtime.Pinner. Where the driver has not pinned it, Copy may block.
func (s *Stream) Copy(copies []Copy) error {
	if err := s.usable(); err != nil || len(copies) == 0 {
		return err
	}
	for i, c := range copies {
		if c.Dst == 0 || c.Src == 0 || c.Size <= 0 || c.Rows < 0 || c.Rows > 1 && min(c.DstPitch, c.SrcPitch) < c.Size {
			return fmt.Errorf("levelzero: copy %d needs two addresses, a positive size and pitches of at least that size, but is %+v", i, c)
		}
	}

	s.lock.Lock()
	defer s.lock.Unlock()
	// Barriers go on both sides, since another runtime may append on either.
	if err := s.order(); err != nil {
		return err
	}
	var inRegion C.int
	r := C.oz_append_copies(s.handle, (*C.oz_copy)(unsafe.Pointer(&copies[0])), C.size_t(len(copies)), s.ctx.regionLimits(), &inRegion)
	call := "zeCommandListAppendMemoryCopy"
	if inRegion != 0 {
		call = "zeCommandListAppendMemoryCopyRegion"
	}
	return cmp.Or(s.ctx.check(call, r), s.order())
}

// order keeps later commands behind earlier ones. The caller holds the lock.
func (s *Stream) order() error {
	if s.inOrder {
		return nil
	}
	return s.ctx.check("zeCommandListAppendBarrier", C.oz_append_barrier(s.handle, 0, 0))
}

// regionLimits bound the copies that go to zeCommandListAppendMemoryCopyRegion.
// They are tighter than its 32-bit arguments, and Intel's driver returns no error
// beyond them. It writes the pitch as it is into a copy engine's field of 18 bits,
// aborting in some versions if it does not fit. And it adds an address's offset
// within its allocation to the region's origin, in 32 bits. Integrated GPUs get a
// margin, in case an older engine's field is narrower.
func (c *Context) regionLimits() C.oz_region_limits {
	limits := C.oz_region_limits{context: c.handle, max_pitch: 1<<18 - 1, huge_import: C._Bool(c.hugeImport.Load())}
	if c.device.props.Integrated {
		limits.max_pitch = 1<<15 - 1
	}
	return limits
}
