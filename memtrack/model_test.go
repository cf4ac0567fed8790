package memtrack_test

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/memtrack"
)

// The model is a stack of blocks, each tanh(x W), trained by Adam to negate its
// input. Only the CPU has kernels: other backends make the same allocations and
// copies, and skip the arithmetic.
const (
	blocks = 8
	width  = 16
	batch  = 256
)

type recipe struct {
	mixed     bool // compute in bfloat16, keeping float32 weights
	recompute bool // keep only every fourth block's output
	hostAdam  bool // keep the moments on the host, and update there
	only      int  // if positive, run just that block

	peer io.ReadWriter // if set, the other of two ranks that each hold half of every weight
	rank int
}

type model struct {
	recipe
	t          *testing.T
	dev        *device.Device
	tracker    *memtrack.Tracker
	uncached   bool
	afterAlloc func()

	input, exampleWeights matrix
	layers                [blocks]layer
	steps                 int
}

type layer struct {
	weight, grad, cast, out matrix
	moments                 [2]matrix
}

// A matrix is float32 or bfloat16 numbers, in a buffer or on the Go heap.
type matrix struct {
	buf  *device.Buffer
	raw  []byte // nil on a GPU
	half bool
}

func (m matrix) load() []float32 {
	var values []float32
	for raw := m.raw; len(raw) > 0; {
		if m.half {
			values, raw = append(values, math.Float32frombits(uint32(binary.LittleEndian.Uint16(raw))<<16)), raw[2:]
		} else {
			values, raw = append(values, math.Float32frombits(binary.LittleEndian.Uint32(raw))), raw[4:]
		}
	}
	return values
}

// fill sets every element, where there is arithmetic.
func (m matrix) fill(element func(i int) float32) matrix {
	for i := 0; m.half && i < len(m.raw)/2; i++ {
		binary.LittleEndian.PutUint16(m.raw[2*i:], uint16((math.Float32bits(element(i))+0x8000)>>16))
	}
	for i := 0; !m.half && i < len(m.raw)/4; i++ {
		binary.LittleEndian.PutUint32(m.raw[4*i:], math.Float32bits(element(i)))
	}
	return m
}

func (m *model) alloc(elements int, half bool, opts ...device.AllocOption) matrix {
	if m.uncached {
		opts = append(opts, device.Uncached())
	}
	size := 4 * elements
	if half {
		size /= 2
	}
	buf := alloc(m.t, m.dev, size, opts...)
	m.afterAlloc()
	return matrix{buf, buf.Bytes(), half}
}

func (m *model) free(matrices ...*matrix) {
	for _, x := range matrices {
		if x.buf != nil {
			check(m.t, x.buf.Free())
		}
		*x = matrix{}
	}
}

// owned is the range of each weight's elements that this rank holds.
func (m *model) owned() (first, count int) {
	if m.peer == nil {
		return 0, width * width
	}
	return m.rank * width * width / 2, width * width / 2
}

func (m *model) build() {
	random := rand.New(rand.NewPCG(1, 2))
	m.input = m.alloc(batch*width, false).fill(func(int) float32 { return random.Float32() - 0.5 })
	m.exampleWeights = m.alloc(batch, false, memtrack.Buffer.Label()).fill(func(i int) float32 { return 1 + float32(i%2) })
	first, count := m.owned()
	for i := range m.layers {
		whole := make([]float32, width*width)
		for j := range whole {
			whole[j] = float32(random.NormFloat64() / math.Sqrt(width))
		}
		m.layers[i].weight = m.alloc(count, false, memtrack.Parameter.Label()).fill(func(j int) float32 { return whole[first+j] })
	}
}

// step runs forward, backward and Adam, and returns the loss.
func (m *model) step() float64 {
	first, last := 0, blocks-1
	if m.only > 0 {
		first, last = m.only, m.only
	}
	inputOf := func(i int) matrix {
		if i == first {
			return m.input
		}
		return m.layers[i-1].out
	}

	for i := first; i <= last; i++ {
		m.forward(i, inputOf(i), memtrack.Forward)
		if m.recompute && i%4 != 0 {
			m.free(&m.layers[i-1].out)
		}
	}
	loss, dy := m.loss(m.layers[last].out)
	for i := last; i >= first; i-- {
		for j := i - 3; m.recompute && i%4 == 3 && j < i; j++ {
			m.forward(j, inputOf(j), memtrack.Recompute)
		}
		dy = m.backward(i, inputOf(i), dy)
	}
	m.free(&dy)

	m.steps++
	for i := first; i <= last; i++ {
		m.adam(&m.layers[i])
	}
	return loss
}

// product returns a times b, reading each through a pair of strides.
func (m *model) product(rows, inner int, half bool, a matrix, aRow, aCol int, b matrix, bRow, bCol int) matrix {
	defer m.tracker.Op("matmul").End()
	x, y := a.load(), b.load()
	return m.alloc(rows*width, half).fill(func(i int) (sum float32) {
		for k := range inner {
			sum += x[i/width*aRow+k*aCol] * y[k*bRow+i%width*bCol]
		}
		return sum
	})
}

// swap sends half a matrix to the other rank and returns what that one sent.
func (m *model) swap(half *device.Buffer) []byte {
	raw := make([]byte, half.Len())
	check(m.t, m.dev.Download(raw, half))
	_, err := m.peer.Write(raw)
	check(m.t, err)
	_, err = io.ReadFull(m.peer, raw)
	check(m.t, err)
	return raw
}

func (m *model) halfOf(whole matrix, rank int) *device.Buffer {
	half, err := whole.buf.Slice(rank*whole.buf.Len()/2, whole.buf.Len()/2)
	check(m.t, err)
	return half
}

// whole returns the weight that a block computes with, and what releases it.
func (m *model) whole(l *layer) (w matrix, release func()) {
	switch {
	case m.peer != nil:
		defer m.tracker.Op("all-gather").End()
		w = m.alloc(width*width, false, memtrack.Parameter.Label())
		check(m.t, m.dev.Upload(m.halfOf(w, m.rank), l.weight.raw))
		check(m.t, m.dev.Upload(m.halfOf(w, 1-m.rank), m.swap(l.weight.buf)))
		return w, func() { m.free(&w) }
	case m.mixed && l.cast.buf == nil:
		defer m.tracker.Op("cast").End()
		values := l.weight.load()
		l.cast = m.alloc(width*width, true).fill(func(i int) float32 { return values[i] })
		fallthrough
	case m.mixed:
		return l.cast, func() {}
	}
	return l.weight, func() {}
}

func (m *model) forward(i int, in matrix, phase memtrack.Phase) {
	defer m.tracker.Module(fmt.Sprint("block", i), phase).End()
	l := &m.layers[i]
	linear := m.tracker.Module("linear", phase)
	w, release := m.whole(l)
	z := m.product(batch, width, m.mixed, in, width, 1, w, width, 1)
	release()
	linear.End()

	defer m.tracker.Op("tanh").End()
	values := z.load()
	l.out = m.alloc(batch*width, m.mixed).fill(func(i int) float32 { return float32(math.Tanh(float64(values[i]))) })
	m.free(&z)
}

func (m *model) loss(out matrix) (loss float64, dy matrix) {
	defer m.tracker.Module("loss", memtrack.Backward).End()
	x, y, weights := m.input.load(), out.load(), m.exampleWeights.load()
	dy = m.alloc(batch*width, m.mixed).fill(func(i int) float32 {
		miss := y[i] + x[i]
		loss += float64(weights[i/width]*miss*miss) / batch
		return 2 * weights[i/width] * miss / batch
	})
	return loss, dy
}

func (m *model) backward(i int, in, dy matrix) matrix {
	defer m.tracker.Module(fmt.Sprint("block", i), memtrack.Backward).End()
	l := &m.layers[i]
	w, release := m.whole(l)
	defer release()

	y, d := l.out.load(), dy.load()
	dz := m.alloc(batch*width, m.mixed).fill(func(i int) float32 { return d[i] * (1 - y[i]*y[i]) })
	m.free(&dy, &l.out)

	l.grad = m.product(width, batch, false, in, 1, width, dz, width, 1)
	if m.peer != nil { // reduce-scatter
		first, count := m.owned()
		whole := l.grad
		mine, theirs := whole.load(), matrix{raw: m.swap(m.halfOf(whole, 1-m.rank))}.load()
		l.grad = m.alloc(count, false).fill(func(i int) float32 { return (mine[first+i] + theirs[i]) / 2 })
		m.free(&whole)
	}
	check(m.t, m.tracker.Mark(memtrack.Gradient, l.grad.buf))

	dx := m.product(batch, width, m.mixed, dz, width, 1, w, 1, width)
	m.free(&dz, &l.cast)
	return dx
}

func (m *model) adam(l *layer) {
	defer m.tracker.Op("adam").End()
	_, count := m.owned()
	for i := range l.moments {
		switch {
		case m.steps > 1:
		case m.hostAdam:
			l.moments[i].raw = make([]byte, 4*count)
			remove, err := memtrack.EnterSlice(m.tracker, memtrack.OptimizerState, l.moments[i].raw)
			check(m.t, err)
			m.t.Cleanup(remove)
		default:
			l.moments[i] = m.alloc(count, false, memtrack.OptimizerState.Label()).fill(func(int) float32 { return 0 })
		}
	}
	weight, grad := l.weight, l.grad
	if m.hostAdam {
		weight, grad = m.fetch(weight), m.fetch(grad)
		defer m.free(&weight, &grad)
	}

	w, g, mean, square := weight.load(), grad.load(), l.moments[0].load(), l.moments[1].load()
	mean = l.moments[0].fill(func(i int) float32 { return 0.9*mean[i] + 0.1*g[i] }).load()
	square = l.moments[1].fill(func(i int) float32 { return 0.999*square[i] + 0.001*g[i]*g[i] }).load()
	meanBias, squareBias := 1-math.Pow(0.9, float64(m.steps)), 1-math.Pow(0.999, float64(m.steps))
	weight.fill(func(i int) float32 {
		return w[i] - float32(1e-3*float64(mean[i])/meanBias/(math.Sqrt(float64(square[i])/squareBias)+1e-8))
	})

	if m.hostAdam {
		check(m.t, m.dev.Upload(l.weight.buf, weight.raw))
	}
	m.free(&l.grad)
}

// fetch copies a matrix into pinned memory.
func (m *model) fetch(x matrix) matrix {
	host, err := m.dev.AllocHost(x.buf.Len(), memtrack.Temporary.Label())
	check(m.t, err)
	check(m.t, m.dev.Download(host.Bytes(), x.buf))
	return matrix{buf: host, raw: host.Bytes()}
}
