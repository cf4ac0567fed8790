package stage

import (
	"cmp"
	"errors"
	"slices"

	"github.com/offstage-go/offstage/internal/hostmem"
)

var errOverlappingView = errors.New("its strides may make elements overlap, so it cannot be restored into: restore the tensor that it is a view of")

// findTies says for each tensor whether its extent meets another's, or returns
// nil if none does. It fails if a view's own elements may overlap.
func (c *capture) findTies() ([]bool, error) {
	type extent struct {
		lo, hi uintptr
		tensor int
	}
	extents := make([]extent, 0, len(c.places))
	for i := range c.places {
		f, p := &c.forms[i], &c.places[i]
		lo, size := p.addr, f.size()
		if p.host != nil {
			lo = hostmem.Addr(p.host)
		}
		if p.strides != nil {
			var ok bool
			if size, ok = span(f.shape, p.strides, f.dtype.Bits()/8); !ok {
				return nil, tensorError(f.name, errOverlappingView)
			}
		}
		if size > 0 {
			extents = append(extents, extent{lo, lo + uintptr(size), i})
		}
	}
	slices.SortFunc(extents, func(a, b extent) int { return cmp.Compare(a.lo, b.lo) })

	var tied []bool
	var furthest extent
	for _, e := range extents {
		if e.lo < furthest.hi {
			if tied == nil {
				tied = make([]bool, len(c.places))
			}
			tied[e.tensor], tied[furthest.tensor] = true, true
		}
		if e.hi > furthest.hi {
			furthest = e
		}
	}
	return tied, nil
}

// span returns the bytes from a view's first element to the end of its last. ok
// says that each axis steps clear of all the finer ones.
func span(shape, strides []int, elem int) (size int, ok bool) {
	var axes []int
	for i, n := range shape {
		if n > 1 {
			axes = append(axes, i)
		}
	}
	slices.SortFunc(axes, func(a, b int) int { return cmp.Compare(strides[a], strides[b]) })
	size = elem
	for _, i := range axes {
		if strides[i] < size {
			return 0, false
		}
		size += (shape[i] - 1) * strides[i]
	}
	return size, true
}
