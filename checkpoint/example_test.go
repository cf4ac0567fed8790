package checkpoint_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"syscall"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/tensor"
)

// A training loop that resumes by itself, and saves while it computes gradients.
func Example() {
	root, err := os.MkdirTemp("", "run")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(root) }()
	for _, steps := range []int64{20, 30} {
		if err := train(context.Background(), root, steps); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// from step 0 to 20
	// from step 20 to 30
}

func train(ctx context.Context, root string, steps int64) (err error) {
	weights, gradient, pcg := make([]float32, 1024), make([]float32, 1024), rand.NewPCG(1, 2)
	state := tensor.State{
		Tensors: map[string]tensor.Tensor{"model.w": tensor.Of(weights, 32, 32)},
		Values:  map[string]any{"rng": pcg},
	}

	ckpt, err := checkpoint.Open(ctx, root, checkpoint.Options{
		Keep: 3,
		When: checkpoint.Policy{Steps: 10, Signals: []os.Signal{syscall.SIGTERM}},
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, ckpt.Close()) }()

	step, err := ckpt.Restore(ctx, state)
	if err != nil && !errors.Is(err, checkpoint.ErrNoCheckpoint) {
		return err
	}
	fmt.Println("from step", step, "to", steps)

	var save *checkpoint.Save
	for step < steps {
		backward(gradient, weights, pcg) // only reads the weights
		if save != nil {
			if err := save.Staged(ctx); err != nil {
				return err
			}
		}
		update(weights, gradient)
		step++

		due, err := ckpt.Due(ctx, step)
		if err != nil {
			return err
		}
		if due.Save {
			if save, err = ckpt.Start(ctx, step, state); err != nil {
				return err
			}
		}
		if due.Stop {
			break
		}
	}
	return nil
}

func backward(gradient, weights []float32, source rand.Source) {
	for i, w := range weights {
		gradient[i] = w - rand.New(source).Float32()
	}
}

func update(weights, gradient []float32) {
	for i, g := range gradient {
		weights[i] -= 0.1 * g
	}
}

// Rolling back after a loss spike.
func ExampleCheckpointer_Rewind() {
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx := context.Background()
	root, err := os.MkdirTemp("", "run")
	must(err)
	defer func() { must(os.RemoveAll(root)) }()
	ckpt, err := checkpoint.Open(ctx, root, checkpoint.Options{})
	must(err)

	var loss float64
	state := tensor.State{Values: map[string]any{"loss": &loss}}
	for i, l := range []float64{2.5, 2.1, 900} {
		loss = l
		_, err := ckpt.Save(ctx, int64(100*(i+1)), state)
		must(err)
	}

	must(ckpt.Rewind(ctx, 200))
	step, err := ckpt.Restore(ctx, state)
	must(err)
	fmt.Println(step, loss)
	must(ckpt.Close())
	// Output: 200 2.1
}

// An evaluator that learns the shapes from the checkpoint, and reads one tensor.
func ExampleCheckpointer_Contents() {
	root, err := os.MkdirTemp("", "run")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(root) }()
	ctx := context.Background()
	if err := errors.Join(train(ctx, root, 10), evaluate(ctx, root)); err != nil {
		log.Fatal(err)
	}
	// Output:
	// from step 0 to 10
	// step 10 has model.w as F32 [32 32]
}

func evaluate(ctx context.Context, root string) (err error) {
	ckpt, err := checkpoint.Open(ctx, root, checkpoint.Options{ReadOnly: true})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, ckpt.Close()) }()

	contents, err := ckpt.Contents(ctx)
	if err != nil {
		return err
	}
	info := contents.Tensors["model.w"]
	size, err := info.DType.Size(info.Shape...)
	if err != nil {
		return err
	}
	state := tensor.State{Tensors: map[string]tensor.Tensor{
		"model.w": tensor.OfBytes(make([]byte, size), info.DType, info.Shape...),
	}}
	step, err := ckpt.Restore(ctx, state, checkpoint.AtStep(contents.Step))
	if err != nil {
		return err
	}
	fmt.Println("step", step, "has model.w as", info.DType, info.Shape)
	return nil
}
