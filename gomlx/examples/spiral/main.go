// Spiral trains a GoMLX network, with Adam and dropout on the pure-Go backend, to
// tell three interleaved spirals apart. Kill it at any moment and run it again: it
// resumes, and ends with the same weights as a run that was never stopped.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"syscall"

	"github.com/gomlx/gomlx/backends"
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

const arms, hidden, batch = 3, 32, 64

// spirals is an endless dataset, whose position is its generator's state.
type spirals struct{ source *rand.PCG }

func (spirals) Name() string { return "spirals" }
func (spirals) Reset()       {}

func (s spirals) Yield() (_ any, inputs, labels []*tensors.Tensor, _ error) {
	points, classes := s.sample(batch)
	return nil, []*tensors.Tensor{points}, []*tensors.Tensor{tensors.FromFlatDataAndDimensions(classes, batch, 1)}, nil
}

func (s spirals) sample(n int) (points *tensors.Tensor, classes []int32) {
	random := rand.New(s.source)
	var xy []float32
	for range n {
		arm, radius := random.Int32N(arms), 0.1+0.9*random.Float64()
		sin, cos := math.Sincos(2*math.Pi*float64(arm)/arms + 4*radius + 0.2*random.NormFloat64())
		xy, classes = append(xy, float32(3*radius*cos), float32(3*radius*sin)), append(classes, arm)
	}
	return tensors.FromFlatDataAndDimensions(xy, n, 2), classes
}

func network(model *mlcontext.Context, _ any, inputs []*graph.Node) []*graph.Node {
	model, x := model.In("network"), inputs[0]
	for layer := range 2 {
		x = graph.Tanh(layers.Dense(model.Inf("hidden%d", layer), x, true, hidden))
		x = layers.DropoutStatic(model, x, 0.05)
	}
	return []*graph.Node{layers.Dense(model.In("output"), x, true, arms)}
}

func main() {
	dir := flag.String("dir", "runs/spiral", "where the checkpoints go")
	steps := flag.Int("steps", 1000, "the step to train to")
	every := flag.Int64("every", 100, "steps between checkpoints")
	flag.Parse()
	if err := run(context.Background(), *dir, *steps, *every); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, dir string, steps int, every int64) error {
	backend, err := simplego.New("")
	if err != nil {
		return err
	}
	model := mlcontext.New()
	model.SetParam(mlcontext.ParamInitialSeed, int64(1))
	adam := optimizers.Adam().LearningRate(0.01).Done()
	trainer := train.NewTrainer(backend, model, network, losses.SparseCategoricalCrossEntropyLogits, adam, nil, nil)
	data := spirals{rand.NewPCG(1, 2)}

	loop := train.NewLoop(trainer)
	saver, err := gomlx.Attach(ctx, loop, dir, gomlx.Options{
		Checkpoint: checkpoint.Options{
			Keep:   3,
			When:   checkpoint.Policy{Steps: every, Signals: []os.Signal{syscall.SIGTERM}},
			Logger: slog.Default(),
		},
		Values: map[string]any{"data": data.source},
	})
	if err != nil {
		return err
	}
	if saver.Resumed() {
		fmt.Println("resumed at step", loop.LoopStep)
	}
	_, err = loop.RunToGlobalStep(data, steps)
	if closeErr := saver.Close(); closeErr != nil {
		return errors.Join(err, closeErr)
	}
	if errors.Is(err, gomlx.ErrStopped) {
		fmt.Println("saved and stopped: run again to go on")
		return nil
	}
	if err != nil {
		return err
	}
	return evaluate(backend, model)
}

// evaluate prints the accuracy on new points, and a hash of the weights.
func evaluate(backend backends.Backend, model *mlcontext.Context) error {
	points, classes := spirals{rand.NewPCG(3, 4)}.sample(1000)
	guesses, err := mlcontext.ExecOnce(backend, model.Checked(false), func(model *mlcontext.Context, x *graph.Node) *graph.Node {
		return graph.ArgMax(network(model, nil, []*graph.Node{x})[0], -1)
	}, points)
	if err != nil {
		return err
	}
	right := 0
	for i, guess := range guesses.Value().([]int32) {
		if guess == classes[i] {
			right++
		}
	}
	fmt.Printf("accuracy %.3f\n", float64(right)/float64(len(classes)))

	hash := sha256.New()
	for v := range model.In("network").IterVariablesInScope() {
		if err := v.MustValue().ConstBytes(func(data []byte) { hash.Write(data) }); err != nil {
			return err
		}
	}
	fmt.Printf("weights sha256 %x\n", hash.Sum(nil))
	return nil
}
