package tensor

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
)

// A DType is the type of a tensor's elements. The zero DType is not valid.
type DType uint8

// The dtypes of the safetensors format. Elements are little-endian. F4, F6E2M3
// and F6E3M2 are narrower than a byte, and packed.
const (
	Bool DType = iota + 1
	U8
	I8
	U16
	I16
	U32
	I32
	U64
	I64
	F16
	BF16
	F32
	F64
	C64
	F8E4M3
	F8E5M2
	F8E8M0
	F8E4M3FNUZ
	F8E5M2FNUZ
	F4
	F6E2M3
	F6E3M2
)

var dtypes = [...]struct {
	name string
	bits int
}{
	Bool: {"BOOL", 8}, U8: {"U8", 8}, I8: {"I8", 8},
	U16: {"U16", 16}, I16: {"I16", 16},
	U32: {"U32", 32}, I32: {"I32", 32},
	U64: {"U64", 64}, I64: {"I64", 64},
	F16: {"F16", 16}, BF16: {"BF16", 16}, F32: {"F32", 32}, F64: {"F64", 64}, C64: {"C64", 64},
	F8E4M3: {"F8_E4M3", 8}, F8E5M2: {"F8_E5M2", 8}, F8E8M0: {"F8_E8M0", 8},
	F8E4M3FNUZ: {"F8_E4M3FNUZ", 8}, F8E5M2FNUZ: {"F8_E5M2FNUZ", 8},
	F4: {"F4", 4}, F6E2M3: {"F6_E2M3", 6}, F6E3M2: {"F6_E3M2", 6},
}

// MaxDims is the most dimensions that a tensor may have.
const MaxDims = 64

// Bits returns the width of one element, or 0 if d is not valid.
func (d DType) Bits() int {
	if int(d) >= len(dtypes) {
		return 0
	}
	return dtypes[d].bits
}

// String returns the name that safetensors uses, such as "F8_E4M3".
func (d DType) String() string {
	if d.Bits() == 0 {
		return fmt.Sprintf("DType(%d)", uint8(d))
	}
	return dtypes[d].name
}

// MarshalText returns the name that safetensors uses.
func (d DType) MarshalText() ([]byte, error) {
	if d.Bits() == 0 {
		return nil, fmt.Errorf("unknown dtype %v", d)
	}
	return []byte(d.String()), nil
}

// UnmarshalText sets d from the name that safetensors uses.
func (d *DType) UnmarshalText(text []byte) error {
	for known := Bool; int(known) < len(dtypes); known++ {
		if dtypes[known].name == string(text) {
			*d = known
			return nil
		}
	}
	return fmt.Errorf("unknown dtype %.40q", text)
}

// Size returns the bytes that a row-major tensor of this shape takes. It fails
// if the shape is negative or overflows, or leaves a byte partly filled.
func (d DType) Size(shape ...int) (int, error) {
	if d.Bits() == 0 {
		return 0, fmt.Errorf("unknown dtype %v", d)
	}
	if len(shape) > MaxDims {
		return 0, fmt.Errorf("shape has %d dimensions, the limit is %d", len(shape), MaxDims)
	}
	// Empty axes count as 1 here, so that no stride of a valid shape overflows.
	total := uint64(d.Bits())
	for _, n := range shape {
		if n < 0 {
			return 0, fmt.Errorf("shape %v has a negative dimension", shape)
		}
		hi, lo := bits.Mul64(total, uint64(max(n, 1)))
		if hi != 0 || lo > math.MaxInt64 {
			return 0, fmt.Errorf("the size of %v %v overflows", d, shape)
		}
		total = lo
	}
	if slices.Contains(shape, 0) {
		return 0, nil
	}
	if total%8 != 0 {
		return 0, fmt.Errorf("%v %v takes %d bits, which is not a whole number of bytes", d, shape, total)
	}
	return int(total / 8), nil
}
