package stage

import "testing"

func TestAViewCostsItsOwnSizeInFewCopies(t *testing.T) {
	for _, c := range []struct {
		name           string
		shape, strides []int
		copies, bytes  int
		reordered      bool
	}{
		{"two elements of a large storage", []int{2}, []int{1 << 30}, 1, 2, false},
		{"a column", []int{1000}, []int{4096}, 1, 1000, false},
		{"a block", []int{100, 50}, []int{4096, 1}, 1, 5000, false},
		{"a transposition", []int{300, 200}, []int{1, 300}, 1, 60000, true},
		{"a transposed block", []int{30, 200}, []int{1, 300}, 1, 6000, true},
		{"a block of three axes", []int{3, 500, 7}, []int{100000, 10, 1}, 3, 10500, false},
		{"a broadcast row", []int{1000, 8}, []int{0, 1}, 1, 8, true},
		{"a sliding window", []int{1000, 3}, []int{2, 1}, 3, 3000, false},
	} {
		copies, packed := packBox(nil, 0, 0, c.shape, c.strides, 1)
		bytes := 0
		for _, each := range copies {
			bytes += each.Size * each.Rows
		}
		if len(copies) != c.copies || bytes != c.bytes || (packed != nil) != c.reordered {
			t.Errorf("%s: %d copies of %d bytes in all, packed as %v", c.name, len(copies), bytes, packed)
		}
	}
}
