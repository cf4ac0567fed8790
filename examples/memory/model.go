package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/memtrack"
)

const (
	weightBytes = 4 << 20
	outputBytes = 10 << 20
)

// A model keeps its first error, which step returns.
type model struct {
	dev     *device.Device
	tracker *memtrack.Tracker
	layers  [6]layer
	err     error
}

type layer struct{ weight, moments, gradient, output *device.Buffer }

func newModel(dev *device.Device, tracker *memtrack.Tracker) *model {
	m := &model{dev: dev, tracker: tracker}
	for i := range m.layers {
		m.layers[i].weight = m.op("init", weightBytes, memtrack.Parameter.Label())
		m.layers[i].moments = m.op("init", 2*weightBytes, memtrack.OptimizerState.Label())
	}
	return m
}

// op allocates an operation's result. A real one would then launch a kernel.
func (m *model) op(name string, size int, opts ...device.AllocOption) (result *device.Buffer) {
	defer m.tracker.Op(name).End()
	defer m.dev.StartRange(name).End()
	if m.err == nil {
		result, m.err = m.dev.Alloc(size, opts...)
	}
	return result
}

func (m *model) free(buffers ...*device.Buffer) {
	for _, buf := range buffers {
		if buf != nil {
			m.err = errors.Join(m.err, buf.Free())
		}
	}
}

func (m *model) step() error {
	for i := range m.layers {
		scope := m.tracker.Module(fmt.Sprint("layer", i), memtrack.Forward)
		m.layers[i].output = m.op("matmul", outputBytes) // an activation, because of the phase
		scope.End()
	}
	for i, l := range slices.Backward(m.layers[:]) {
		scope := m.tracker.Module(fmt.Sprint("layer", i), memtrack.Backward)
		delta := m.op("input gradient", outputBytes) // a temporary
		m.layers[i].gradient = m.op("weight gradient", weightBytes, memtrack.Gradient.Label())
		m.free(delta, l.output)
		scope.End()
	}
	for _, l := range m.layers {
		m.free(m.op("adam", weightBytes, memtrack.Temporary.Label()), l.gradient)
	}
	return m.err
}
