package bench

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/offstage-go/offstage/tensor"
)

// A Workload is the state that a run copies and saves.
type Workload struct {
	Name string

	// Tensors are allocated one by one, in this order.
	Tensors []Tensor

	// Read fills p with the row-major bytes of Tensors[index] from an offset on.
	// It is called concurrently and many times, and must always give the same
	// bytes. If it is nil, the bytes are random.
	Read func(ctx context.Context, index int, p []byte, offset int64) error
}

// A Tensor describes one tensor of a [Workload].
type Tensor struct {
	Name  string       `json:"name"`
	DType tensor.DType `json:"dtype"`
	Shape []int        `json:"shape"`
}

// GPT2 returns GPT-2 small in float32 with Adam's two moments: 444 tensors of
// very different sizes, 1.49 GB in all.
func GPT2() Workload {
	const vocabulary, positions, width, layers = 50257, 1024, 768, 12
	w := Workload{Name: "gpt2"}
	for _, group := range []string{"model", "adam.exp_avg", "adam.exp_avg_sq"} {
		add := func(name string, shape ...int) {
			w.Tensors = append(w.Tensors, Tensor{group + "." + name, tensor.F32, shape})
		}
		module := func(name string, weight ...int) {
			add(name+".weight", weight...)
			add(name+".bias", weight[len(weight)-1])
		}
		add("wte.weight", vocabulary, width)
		add("wpe.weight", positions, width)
		for layer := range layers {
			block := fmt.Sprintf("h.%d.", layer)
			module(block+"ln_1", width)
			module(block+"attn.c_attn", width, 3*width)
			module(block+"attn.c_proj", width, width)
			module(block+"ln_2", width)
			module(block+"mlp.c_fc", width, 4*width)
			module(block+"mlp.c_proj", 4*width, width)
		}
		module("ln_f", width)
	}
	return w
}

// Small returns 20,000 tensors of 16 KiB, where the cost of each tensor shows.
func Small() Workload { return uniform("small", 20_000, 16<<10) }

// uniform returns count float32 tensors of size bytes.
func uniform(name string, count, size int) Workload {
	w := Workload{Name: name, Tensors: make([]Tensor, count)}
	for i := range w.Tensors {
		w.Tensors[i] = Tensor{fmt.Sprintf("tensor.%06d", i), tensor.F32, []int{size / 4}}
	}
	return w
}

// bounds returns where each tensor starts when they are packed in order, and
// then where the last one ends.
func (w Workload) bounds() ([]int, error) {
	bounds := make([]int, 1, len(w.Tensors)+1)
	seen := make(map[string]bool, len(w.Tensors))
	for i, t := range w.Tensors {
		size, err := t.DType.Size(t.Shape...)
		switch {
		case err != nil:
			return nil, fmt.Errorf("tensor %q: %w", t.Name, err)
		case seen[t.Name]:
			return nil, fmt.Errorf("two tensors are named %q", t.Name)
		case size > math.MaxInt>>8-bounds[i]: // leaves room to add up several copies
			return nil, fmt.Errorf("tensor %q makes the workload larger than any memory", t.Name)
		}
		seen[t.Name] = true
		bounds = append(bounds, bounds[i]+size)
	}
	if bounds[len(w.Tensors)] == 0 {
		return nil, errors.New("the workload holds no bytes, so there is nothing to time")
	}
	return bounds, nil
}
