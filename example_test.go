package offstage_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/tensor"
)

func Example() {
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	root, err := os.MkdirTemp("", "offstage")
	must(err)

	weights, epoch := []float32{1, 2, 3, 4}, 7
	state := tensor.State{
		Tensors: map[string]tensor.Tensor{"model.w": tensor.Of(weights, 2, 2)},
		Values:  map[string]any{"epoch": &epoch},
	}
	ckpt, err := checkpoint.Open(ctx, root, checkpoint.Options{})
	must(err)
	_, err = ckpt.Save(ctx, 100, state)
	must(err)

	weights[0], epoch = -1, 8 // training goes on while the step is written

	step, err := ckpt.Restore(ctx, state)
	must(err)
	fmt.Println(step, weights, epoch)
	must(ckpt.Close())
	must(os.RemoveAll(root))
	// Output: 100 [1 2 3 4] 7
}
