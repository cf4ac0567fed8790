// Minimal is the smallest useful program: it trains ten steps further each time
// it is run, in the folder runs/minimal.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/tensor"
)

func main() {
	if err := train(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func train(ctx context.Context) (err error) {
	weights, loss := make([]float32, 32*32), 1.0
	state := tensor.State{
		Tensors: map[string]tensor.Tensor{"model.w": tensor.Of(weights, 32, 32)},
		Values:  map[string]any{"loss": &loss},
	}
	ckpt, err := checkpoint.Open(ctx, "runs/minimal", checkpoint.Options{Keep: 3})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, ckpt.Close()) }() // waits for pending saves

	step, err := ckpt.Restore(ctx, state) // the newest intact step
	if err != nil && !errors.Is(err, checkpoint.ErrNoCheckpoint) {
		return err
	}
	for range 10 {
		step, weights[0], loss = step+1, weights[0]+1, loss/2 // training goes here
		// Save returns once the state is copied. Writing goes on in the background.
		if _, err := ckpt.Save(ctx, step, state); err != nil {
			return err
		}
	}
	fmt.Println("step", step, "weight", weights[0])
	return nil
}
