package main

import (
	"math"
	"math/rand/v2"

	"gonum.org/v1/gonum/floats"
	"gonum.org/v1/gonum/mat"
)

// A network predicts a byte of text from the few before it: it joins their
// embeddings, and passes them through one hidden layer.
const (
	window = 6  // bytes seen
	width  = 12 // of an embedding
	hidden = 64
	batch  = 32
)

// The network's weight matrices, in the order of their names.
const (
	embedding = iota
	hiddenBias
	hiddenWeight
	outputBias
	outputWeight
	layers
)

var layerNames = [layers]string{"embed", "hidden.bias", "hidden.weight", "output.bias", "output.weight"}

func layerShapes(symbols int) [layers][2]int {
	return [layers][2]int{{symbols, width}, {1, hidden}, {window * width, hidden}, {1, symbols}, {hidden, symbols}}
}

// A corpus is a text with its distinct bytes numbered from 0.
type corpus struct {
	tokens  []byte
	symbols int
}

func newCorpus(text []byte) corpus {
	c := corpus{tokens: make([]byte, len(text))}
	numbers := map[byte]byte{}
	for i, b := range text {
		if _, ok := numbers[b]; !ok {
			numbers[b] = byte(len(numbers))
		}
		c.tokens[i] = numbers[b]
	}
	c.symbols = len(numbers)
	return c
}

// A network works on weights and gradients that an ensemble owns.
type network struct {
	weights, grads [layers]*mat.Dense

	x, h, y, dx, dh mat.Dense // activations and their gradients
}

func (n *network) initialise(rng *rand.Rand) {
	for layer, scale := range [layers]float64{embedding: 1, hiddenWeight: 1 / math.Sqrt(window*width), outputWeight: 0.01} {
		w := n.weights[layer]
		w.Apply(func(int, int, float64) float64 { return scale * rng.NormFloat64() }, w)
	}
}

// gradients runs forward and backward on a random batch, and returns its loss. It
// only reads the weights.
func (n *network) gradients(text corpus, rng *rand.Rand) (loss float64) {
	w, g := &n.weights, &n.grads
	var samples [batch][]byte
	if n.x.IsEmpty() {
		n.x.ReuseAs(batch, window*width)
	}
	for i := range samples {
		samples[i] = text.tokens[rng.IntN(len(text.tokens)-window):][:window+1]
		for j, token := range samples[i][:window] {
			copy(n.x.RawRowView(i)[j*width:], w[embedding].RawRowView(int(token)))
		}
	}
	n.h.Mul(&n.x, w[hiddenWeight])
	n.h.Apply(func(_, j int, v float64) float64 { return math.Tanh(v + w[hiddenBias].At(0, j)) }, &n.h)
	n.y.Mul(&n.h, w[outputWeight])

	// Turn each row of logits into the gradient of its cross-entropy.
	for i, sample := range samples {
		row, next := n.y.RawRowView(i), sample[window]
		floats.Add(row, w[outputBias].RawRowView(0))
		total := floats.LogSumExp(row)
		loss += (total - row[next]) / batch
		for j := range row {
			row[j] = math.Exp(row[j]-total) / batch
		}
		row[next] -= 1.0 / batch
	}

	g[outputWeight].Mul(n.h.T(), &n.y)
	n.dh.Mul(&n.y, w[outputWeight].T())
	n.dh.Apply(func(i, j int, v float64) float64 { h := n.h.At(i, j); return v * (1 - h*h) }, &n.dh)
	g[hiddenWeight].Mul(n.x.T(), &n.dh)
	n.dx.Mul(&n.dh, w[hiddenWeight].T())
	g[embedding].Zero()
	g[hiddenBias].Zero()
	g[outputBias].Zero()
	for i, sample := range samples {
		floats.Add(g[outputBias].RawRowView(0), n.y.RawRowView(i))
		floats.Add(g[hiddenBias].RawRowView(0), n.dh.RawRowView(i))
		for j, token := range sample[:window] {
			floats.Add(g[embedding].RawRowView(int(token)), n.dx.RawRowView(i)[j*width:][:width])
		}
	}
	return loss
}

// adam takes the step-th step, counting from 1, with the moments m and v.
func adam(step int64, weights, grads, m, v []float64) {
	const rate, beta1, beta2, epsilon = 5e-3, 0.9, 0.999, 1e-8
	bias1, bias2 := 1-math.Pow(beta1, float64(step)), 1-math.Pow(beta2, float64(step))
	for i, g := range grads {
		m[i] = beta1*m[i] + (1-beta1)*g
		v[i] = beta2*v[i] + (1-beta2)*g*g
		weights[i] -= rate * m[i] / bias1 / (math.Sqrt(v[i]/bias2) + epsilon)
	}
}
