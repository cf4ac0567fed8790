package checkpoint_test

import (
	"errors"
	"flag"
	"math"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/internal/catalog"
	"github.com/offstage-go/offstage/tensor"
)

// The roots under testdata/v1 were written by the release that fixed version 1 of
// the format. Every later release must restore them, so they are never rewritten.
var newGoldens = flag.String("new-goldens", "", "write the golden roots into this `folder`, for a new format version")

// A golden is one rank's state. The tensors hold their elements' row-major positions.
type golden struct {
	Long, Rows, Columns, Flat, Irregular, Noise []int32
	Half, Packed, Scalar                        []byte

	Epoch  uint64
	Loss   float64
	Cursor int
	Labels map[string]float32
	RNG    []byte
}

func counting(from, to int) (list []int32) {
	for i := from; i < to; i++ {
		list = append(list, int32(i))
	}
	return list
}

// newGolden returns a rank's part and its description, for one rank or three.
func newGolden(rank, size int) (*golden, *rand.PCG, tensor.State) {
	g := &golden{
		Long: counting(0, 12), Rows: counting(0, 14), Columns: counting(0, 6), Flat: counting(0, 24), Irregular: counting(0, 4),
		Noise: counting(rank, 2*rank+1), Half: []byte{0x80, 0x3f, 0, 0x40}, Packed: []byte{0x21, 0x43}, Scalar: []byte{1},
		Epoch: math.MaxUint64, Loss: math.NaN(), Cursor: 100 + rank, Labels: map[string]float32{"up": float32(math.Inf(1))},
	}
	if size == 1 {
		g.Long = counting(0, 70000) // two blocks
	}
	pcg := rand.NewPCG(uint64(rank), 7)
	g.RNG, _ = pcg.MarshalBinary()
	state := tensors(
		"long", tensor.Of(g.Long, len(g.Long)), "rows", tensor.Of(g.Rows, 7, 2), "columns", tensor.Of(g.Columns, 2, 3),
		"flat", tensor.Of(g.Flat, 2, 3, 4), "irregular", tensor.Of(g.Irregular, 2, 2), "noise", tensor.Of(g.Noise, rank+1).PerRank(),
		"half", tensor.OfBytes(g.Half, tensor.BF16, 2), "packed", tensor.OfBytes(g.Packed, tensor.F4, 4),
		"scalar/é", tensor.OfBytes(g.Scalar, tensor.Bool), "empty", tensor.Of([]float32{}, 0, 3),
		"epoch", &g.Epoch, "loss", &g.Loss, "labels", &g.Labels, "cursor", tensor.PerRank(&g.Cursor), "rng", tensor.PerRank(pcg),
	)
	if size == 3 {
		from, to := []int{0, 3, 6}[rank], []int{3, 6, 7}[rank]
		g.Rows, g.Columns, g.Flat = counting(2*from, 2*to), []int32{int32(rank), int32(3 + rank)}, counting(7*rank, []int{7, 14, 24}[rank])
		g.Irregular = [][]int32{{0, 2}, {1}, {3}}[rank]
		state.Tensors["rows"] = tensor.Of(g.Rows, to-from, 2).ShardOf([]int{7, 2}, []int{from, 0})
		state.Tensors["columns"] = tensor.Of(g.Columns, 2, 1).ShardOf([]int{2, 3}, []int{0, rank})
		state.Tensors["flat"] = tensor.Of(g.Flat, len(g.Flat)).FlatShardOf([]int{2, 3, 4}, 7*rank)
		state.Tensors["irregular"] = tensor.Of(g.Irregular, len(g.Irregular), 1).ShardOf([]int{2, 2}, []int{rank / 2, min(rank, 1)})
	}
	return g, pcg, state
}

var goldenRoots = map[string]int{"one-rank": 1, "three-ranks": 3}

func TestGoldensRestore(t *testing.T) {
	for name, size := range goldenRoots {
		root := "testdata/v1/" + name
		c := openRoot(t, root, checkpoint.Options{ReadOnly: true})
		wantSteps(t, c, 100)
		check(t, catalog.Verify(ctx, folder(t, root), newestKey(t, folder(t, root))))
		for rank := range size {
			want, _, _ := newGolden(rank, size)
			got, pcg, state := newGolden(rank, size)
			for _, x := range state.Tensors {
				clear(x.Bytes())
			}
			got.Epoch, got.Loss, got.Cursor, got.Labels, *pcg = 0, 0, 0, nil, rand.PCG{}
			_, err := c.Restore(ctx, state, checkpoint.FromRank(rank))
			check(t, err)
			got.RNG, _ = pcg.MarshalBinary()
			equal(t, name, got, want)
		}
		flat, irregular := make([]int32, 24), make([]int32, 4)
		_, err := c.Restore(ctx, tensors("flat", tensor.Of(flat, 2, 3, 4), "irregular", tensor.Of(irregular, 2, 2)))
		check(t, err)
		equal(t, "whole tensors", [][]int32{flat, irregular}, [][]int32{counting(0, 24), counting(0, 4)})
	}
}

func TestWriteNewGoldens(t *testing.T) {
	if *newGoldens == "" {
		t.Skip("needs -new-goldens")
	}
	for name, size := range goldenRoots {
		root := *newGoldens + "/" + name
		check(t, errors.Join(each(size, func(rank int) error {
			c, err := checkpoint.Open(ctx, root, checkpoint.Options{Rank: rank, WorldSize: size})
			if err != nil {
				return err
			}
			// The root ends with a second generation of step 100, and step 200 set aside.
			_, _, state := newGolden(rank, size)
			return errors.Join(save(c, 100, state), save(c, 100, state, checkpoint.Replace()), save(c, 200, tensor.State{}), c.Rewind(ctx, 100), c.Close())
		})...))
		check(t, os.RemoveAll(root+"/.offstage"))
	}
}
