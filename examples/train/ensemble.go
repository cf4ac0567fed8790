package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"

	"gonum.org/v1/gonum/mat"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/tensor"
)

// members is the number of networks in the whole ensemble. Each learns by itself,
// so ranks need no collectives, and the result does not depend on their number.
const members = 6

// An ensemble is one rank's members. Each parameter is stacked over all members
// along its first axis, so a rank's part is a shard, which may be empty.
//
// The weights live on the device and Adam's moments on the host, as with an
// offloaded optimizer. Gonum has no kernels, so it computes on a host copy of the
// weights, which each update uploads.
type ensemble struct {
	dev      *device.Device
	text     corpus
	textHash string
	first    int // of this rank's members
	networks []network
	params   [layers]parameter
	rng      *rand.PCG // in step on every rank
}

type parameter struct {
	rows, cols           int
	weights, grads, m, v []float64
	onDevice             *device.Buffer
}

func bytesOf(data []float64) []byte { return tensor.Of(data, len(data)).Bytes() }

// newEnsemble's device memory is freed with the device.
func newEnsemble(dev *device.Device, text []byte, rank, ranks int) (*ensemble, error) {
	if len(text) <= window {
		return nil, fmt.Errorf("the text has %d bytes, and needs more than %d", len(text), window)
	}
	first, end := rank*members/ranks, (rank+1)*members/ranks
	e := &ensemble{
		dev: dev, text: newCorpus(text), textHash: fmt.Sprintf("%x", sha256.Sum256(text)),
		first: first, networks: make([]network, end-first), rng: rand.NewPCG(1, 2),
	}
	for layer, shape := range layerShapes(e.text.symbols) {
		size := shape[0] * shape[1]
		zeros := func() []float64 { return make([]float64, len(e.networks)*size) }
		p := parameter{rows: shape[0], cols: shape[1], weights: zeros(), grads: zeros(), m: zeros(), v: zeros()}
		var err error
		if p.onDevice, err = dev.Alloc(len(bytesOf(p.weights))); err != nil {
			return nil, err
		}
		for i := range e.networks {
			e.networks[i].weights[layer] = mat.NewDense(p.rows, p.cols, p.weights[i*size:][:size])
			e.networks[i].grads[layer] = mat.NewDense(p.rows, p.cols, p.grads[i*size:][:size])
		}
		e.params[layer] = p
	}
	for i := range e.networks {
		e.networks[i].initialise(e.generator(0, i))
	}
	return e, e.upload()
}

// generator gives a member random numbers of its own, whichever rank has it.
func (e *ensemble) generator(seed uint64, i int) *rand.Rand {
	return rand.New(rand.NewPCG(seed, uint64(e.first+i)))
}

// state describes all that training needs in order to go on.
func (e *ensemble) state() tensor.State {
	tensors := map[string]tensor.Tensor{}
	for layer, p := range e.params {
		name, mine := layerNames[layer], len(e.networks)
		global, offset := []int{members, p.rows, p.cols}, []int{e.first, 0, 0}
		tensors["model."+name] = tensor.On(p.onDevice, tensor.F64, mine, p.rows, p.cols).ShardOf(global, offset)
		tensors["adam.m."+name] = tensor.Of(p.m, mine, p.rows, p.cols).ShardOf(global, offset)
		tensors["adam.v."+name] = tensor.Of(p.v, mine, p.rows, p.cols).ShardOf(global, offset)
	}
	return tensor.State{Tensors: tensors, Values: map[string]any{"rng": e.rng, "text_sha256": &e.textHash}}
}

// gradients returns the mean loss of this rank's members. It changes no tensor of
// the state, so it may run while a save is being staged.
func (e *ensemble) gradients() (loss float64) {
	seed := e.rng.Uint64()
	for i := range e.networks {
		loss += e.networks[i].gradients(e.text, e.generator(seed, i)) / float64(len(e.networks))
	}
	return loss
}

// update changes every tensor of the state.
func (e *ensemble) update(step int64) error {
	for _, p := range e.params {
		adam(step, p.weights, p.grads, p.m, p.v)
	}
	return e.upload()
}

func (e *ensemble) upload() (err error) {
	for _, p := range e.params {
		err = errors.Join(err, e.dev.Upload(p.onDevice, bytesOf(p.weights)))
	}
	return err
}

func (e *ensemble) download() (err error) {
	for _, p := range e.params {
		err = errors.Join(err, e.dev.Download(bytesOf(p.weights), p.onDevice))
	}
	return err
}
