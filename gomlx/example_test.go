package gomlx_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/gomlx/gomlx/backends/simplego"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	mlcontext "github.com/gomlx/gomlx/pkg/ml/context"
	"github.com/gomlx/gomlx/pkg/ml/layers"
	"github.com/gomlx/gomlx/pkg/ml/train"
	"github.com/gomlx/gomlx/pkg/ml/train/losses"
	"github.com/gomlx/gomlx/pkg/ml/train/optimizers"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/gomlx"
)

// line is a dataset with one batch, of points on y = 2x + 1.
type line struct{}

func (line) Name() string { return "line" }
func (line) Reset()       {}
func (line) Yield() (_ any, inputs, labels []*tensors.Tensor, _ error) {
	x, y := tensors.FromValue([][]float32{{0}, {1}}), tensors.FromValue([][]float32{{1}, {3}})
	return nil, []*tensors.Tensor{x}, []*tensors.Tensor{y}, nil
}

func fit(ctx context.Context, root string, steps int) error {
	backend, err := simplego.New("")
	if err != nil {
		return err
	}
	linear := func(model *mlcontext.Context, _ any, inputs []*graph.Node) []*graph.Node {
		return []*graph.Node{layers.Dense(model, inputs[0], true, 1)}
	}
	trainer := train.NewTrainer(backend, mlcontext.New(), linear, losses.MeanSquaredError, optimizers.Adam().Done(), nil, nil)

	loop := train.NewLoop(trainer)
	saver, err := gomlx.Attach(ctx, loop, root, gomlx.Options{
		Checkpoint: checkpoint.Options{Keep: 3, When: checkpoint.Policy{Steps: 10}},
	})
	if err != nil {
		return err
	}
	fmt.Println("from step", loop.LoopStep, "to", steps)
	_, err = loop.RunToGlobalStep(line{}, steps)
	return errors.Join(err, saver.Close())
}

func Example() {
	root, err := os.MkdirTemp("", "gomlx")
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	if err := errors.Join(fit(ctx, root, 25), fit(ctx, root, 40), os.RemoveAll(root)); err != nil {
		log.Fatal(err)
	}
	// Output:
	// from step 0 to 25
	// from step 25 to 40
}
