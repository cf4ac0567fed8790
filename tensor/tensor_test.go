package tensor_test

import (
	"math"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/offstage-go/offstage/tensor"
)

func TestCheck(t *testing.T) {
	six := make([]float32, 6)
	w := tensor.Of(six, 2, 3)
	for _, c := range []struct {
		tensor tensor.Tensor
		want   string // in the error; "" for none
	}{
		{w, ""},
		{tensor.Of(six[:1]), ""},
		{tensor.Of([]float32(nil), 2, 0), ""},
		{tensor.Of(six, 3, 2).Strided(1, 3), ""},
		{tensor.Of(six, 2).Strided(5), ""},
		{tensor.Of(six, 1, 0).Strided(math.MaxInt, math.MaxInt), ""},
		{tensor.Of(make([]uint16, 4), 4).As(tensor.BF16), ""},
		{tensor.OfBytes(make([]byte, 3), tensor.F6E2M3, 4), ""},
		{w.ShardOf([]int{4, 3}, []int{2, 0}), ""},
		{tensor.Of(six, 6).FlatShardOf([]int{2, 4}, 2), ""},

		{tensor.Tensor{}, "no dtype"},
		{w.As(200), "unknown dtype"},
		{tensor.Of(six), "F32 [] needs 4 bytes, slice has 24: with no shape it is a scalar, so give its shape"},
		{tensor.Of(six, 7), "F32 [7] needs 28 bytes, slice has 24"},
		{tensor.Of(six, -2, -3), "negative"},
		{tensor.Of(six, 1<<31, 1<<31), "overflows"},
		{tensor.Of(six[:0], 0, 1<<40, 1<<40), "overflows"},
		{tensor.Of(six, make([]int, 65)...), "65 dimensions"},
		{tensor.On(nil, tensor.F32), "no buffer"},
		{tensor.OfBytes(make([]byte, 2), tensor.F4, 3), "12 bits"},
		{tensor.OfBytes(make([]byte, 2), tensor.F4, 4).Strided(1), "cannot be strided"},
		{w.Strided(), "strides [] have 0"},
		{w.Strided(3, -1), "negative"},
		{w.Strided(4, 1), "needs 28 bytes, slice has 24"},
		{w.Strided(math.MaxInt/2, 1), "overflows"},
		{w.ShardOf([]int{4}, []int{0, 0}), "differ in their dimensions"},
		{w.ShardOf([]int{4, 3}, []int{3, 0}), "does not fit"},
		{w.ShardOf([]int{4, 3}, []int{math.MaxInt, 0}), "does not fit"},
		{w.ShardOf([]int{4, 3}, []int{-1, 0}), "does not fit"},
		{w.ShardOf([]int{1 << 62, 3}, []int{0, 0}), "global shape"},
		{w.ShardOf([]int{4, 3}, []int{0, 0}).PerRank(), "choose one"},
		{w.FlatShardOf([]int{12}, 0), "one dimension"},
		{tensor.Of(six, 6).FlatShardOf([]int{2, 4}, 3), "do not fit"},
		{tensor.OfBytes(make([]byte, 2), tensor.F4, 4).FlatShardOf([]int{2, 4}, 1), "rectangle at [0 1]"},
	} {
		err := c.tensor.Check()
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v %v: error %v, want %q", c.tensor.DType(), c.tensor.Shape(), err, c.want)
		}
	}
}

func TestOfSharesMemoryButNotDescriptions(t *testing.T) {
	type weight float32
	data, numbers := []weight{0, 0}, []int{2}
	plain := tensor.Of(data, numbers...).Strided(1)
	shard := plain.ShardOf(numbers, []int{0})
	numbers[0], data[1] = 9, 1

	global, _, _ := shard.Shard()
	_, _, sharded := plain.Shard()
	got := []any{shard.DType(), shard.Shape(), global, shard.Bytes(), sharded}
	want := []any{tensor.F32, []int{2}, []int{2}, []byte{0, 0, 0, 0, 0, 0, 0x80, 0x3f}, false}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestDTypeNames(t *testing.T) {
	want := map[int]string{
		4: "F4", 6: "F6_E2M3 F6_E3M2", 8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
		16: "U16 I16 F16 BF16", 32: "U32 I32 F32", 64: "U64 I64 F64 C64",
	}
	for bits, names := range want {
		for name := range strings.FieldsSeq(names) {
			var d tensor.DType
			if err := d.UnmarshalText([]byte(name)); err != nil || d.Bits() != bits || d.String() != name {
				t.Errorf("%s: got %v of %d bits, error %v", name, d, d.Bits(), err)
			}
		}
	}
	if err := new(tensor.DType).UnmarshalText(nil); err == nil {
		t.Error("an empty name was accepted")
	}
}
