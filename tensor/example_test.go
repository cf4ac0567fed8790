package tensor_test

import (
	"fmt"
	"math/rand/v2"

	"github.com/offstage-go/offstage/tensor"
)

func Example() {
	const rank = 1
	m, rows, mean := make([]float32, 12), make([]uint16, 8*64), make([]float32, 64)
	epoch, rng := 3, rand.NewPCG(1, rank)

	state := tensor.State{
		Tensors: map[string]tensor.Tensor{
			"weight":     tensor.Of(m, 3, 4),
			"transposed": tensor.Of(m, 4, 3).Strided(1, 4),
			"embedding":  tensor.Of(rows, 8, 64).As(tensor.BF16).ShardOf([]int{32, 64}, []int{8 * rank, 0}),
			"norm.mean":  tensor.Of(mean, 64).Volatile().PerRank(),
		},
		Values: map[string]any{"epoch": &epoch, "rng": tensor.PerRank(rng)},
	}

	embedding := state.Tensors["embedding"]
	fmt.Println(embedding.DType(), embedding.Shape(), embedding.Size())
	fmt.Println(tensor.Of(m, 4, 4).Check())
	// Output:
	// BF16 [8 64] 1024
	// F32 [4 4] needs 64 bytes, slice has 48
}
