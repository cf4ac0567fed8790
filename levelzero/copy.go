//go:build xpu

package levelzero

// #cgo noescape oz_append_copies
// #cgo nocallback oz_append_copies
// #include "binding.h"
import "C"

import (
	"cmp"
	"fmt"
	"math"
	"slices"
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
	copies = fitRegions(copies)

	s.lock.Lock()
	defer s.lock.Unlock()
	// Barriers go on both sides, since another runtime may append on either.
	if err := s.order(); err != nil {
		return err
	}
	var failed C.size_t
	r := C.oz_append_copies(s.handle, (*C.oz_copy)(unsafe.Pointer(&copies[0])), C.size_t(len(copies)), &failed)
	call := "zeCommandListAppendMemoryCopy"
	if copies[failed].Rows > 1 {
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

// maxRegion bounds rows times pitch in one region call. Its arguments have 32
// bits, and so does the product, which stands in for the slice pitch.
const maxRegion = math.MaxUint32

// rowsPerCall is how many of the copy's rows one driver call can move.
func (c Copy) rowsPerCall() int {
	return max(1, maxRegion/max(c.DstPitch, c.SrcPitch))
}

func (c Copy) tooLarge() bool { return c.Rows > 1 && c.Rows > c.rowsPerCall() }

// fitRegions cuts pitched copies that are too large into bands of rows. It leaves
// its argument as it is.
func fitRegions(copies []Copy) []Copy {
	if !slices.ContainsFunc(copies, Copy.tooLarge) {
		return copies
	}
	var fitted []Copy
	for _, c := range copies {
		for c.tooLarge() {
			band := c
			band.Rows = c.rowsPerCall()
			fitted = append(fitted, band)
			c.Dst += uintptr(band.Rows * c.DstPitch)
			c.Src += uintptr(band.Rows * c.SrcPitch)
			c.Rows -= band.Rows
		}
		fitted = append(fitted, c)
	}
	return fitted
}
