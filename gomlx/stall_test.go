package gomlx_test

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/gomlx/gomlx/backends/simplego"
	"github.com/gomlx/gomlx/pkg/core/dtypes"
	"github.com/gomlx/gomlx/pkg/core/graph"
	"github.com/gomlx/gomlx/pkg/core/shapes"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	mlcontext "github.com/gomlx/gomlx/pkg/ml/context"
	"github.com/gomlx/gomlx/pkg/ml/context/checkpoints"
	"github.com/gomlx/gomlx/pkg/ml/train"
	"github.com/gomlx/gomlx/pkg/ml/train/losses"
	"github.com/gomlx/gomlx/pkg/ml/train/optimizers"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/gomlx"
)

// A contender is a loop with one way of saving attached.
type contender struct {
	name   string
	loop   *train.Loop
	stalls []float64 // in ms: the time that its hooks took after each step
}

func newContender(name string, trainer *train.Trainer) *contender {
	c := &contender{name: name, loop: train.NewLoop(trainer)}
	var start time.Time
	c.loop.OnStep("start", math.MinInt, func(*train.Loop, []*tensors.Tensor) error {
		start = time.Now()
		return nil
	})
	c.loop.OnStep("stop", math.MaxInt, func(*train.Loop, []*tensors.Tensor) error {
		c.stalls = append(c.stalls, time.Since(start).Seconds()*1e3)
		return nil
	})
	return c
}

// median leaves out the first save, which allocates.
func (c *contender) median() float64 {
	sorted := slices.Sorted(slices.Values(c.stalls[1:]))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// BenchmarkStall gives how long a loop stands still to save 256 MiB of random
// variables that each step updates. The three ways take turns, and each save is
// finished before the next step. Run it with -benchtime 5x.
func BenchmarkStall(b *testing.B) {
	const count, elements = 64, 1 << 20
	backend, err := simplego.New("")
	check(b, err)
	model := mlcontext.New().Checked(false)
	weights := func(model *mlcontext.Context, _ any, inputs []*graph.Node) []*graph.Node {
		x := inputs[0]
		for i := range count {
			w := model.VariableWithShape(fmt.Sprint("w", i), shapes.Make(dtypes.Float32, 1024, elements/1024))
			x = graph.Add(x, graph.ReduceAllMean(w.ValueGraph(x.Graph())))
		}
		return []*graph.Node{x}
	}
	trainer := train.NewTrainer(backend, model, weights, losses.MeanSquaredError, optimizers.StochasticGradientDescent().Done(), nil, nil)

	ours := newContender("offstage", trainer)
	root := b.TempDir()
	saver, err := gomlx.Attach(b.Context(), ours.loop, root, gomlx.Options{
		Checkpoint: checkpoint.Options{Keep: 1, When: checkpoint.Policy{Steps: 1}},
	})
	check(b, err)
	theirs := func(name string, config *checkpoints.Config) *contender {
		handler, err := config.Dir(b.TempDir()).Keep(1).Done()
		check(b, err)
		c := newContender(name, trainer)
		c.loop.OnStep("save", 0, handler.OnStepFn)
		return c
	}
	contenders := []*contender{
		theirs("uncompressed", checkpoints.Build(model).WithCompression(checkpoints.BinUncompressed)),
		theirs("default", checkpoints.Build(model)),
		ours,
	}
	round := func() {
		for _, c := range contenders {
			_, err := c.loop.RunSteps(line{}, 1)
			check(b, err)
		}
	}
	round()
	for b.Loop() {
		round()
	}
	check(b, saver.Close())

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(ours.stalls[0], "offstage-first-ms")
	for _, c := range contenders {
		b.ReportMetric(c.median(), c.name+"-ms")
		if c != ours {
			b.ReportMetric(c.median()/ours.median(), c.name+"/offstage")
		}
	}

	// Ours was the last to save, so a resumed model must equal this one.
	resumed := mlcontext.New()
	saver, err = gomlx.Attach(b.Context(), train.NewLoop(train.NewTrainer(backend, resumed, weights, nil, nil, nil, nil)), root, gomlx.Options{})
	check(b, err)
	check(b, saver.Close())
	for i := range count {
		name := fmt.Sprint("w", i)
		want, got := model.GetVariable(name).MustValue(), resumed.GetVariable(name).MustValue()
		if !slices.Equal(tensors.MustCopyFlatData[float32](want), tensors.MustCopyFlatData[float32](got)) {
			b.Fatalf("%s did not come back", name)
		}
	}
}
