// Package gonum describes gonum's dense matrices and vectors as tensors, without
// copying them. A save reads their memory, and a restore writes it in place.
//
// A sliced view, a row or a column costs only its own elements: a save stores no
// others, and a restore touches no others.
//
// A tensor describes the memory that its matrix has now. After anything that
// may give the matrix other memory, such as CloneFrom, Grow or Reset, describe
// it again. A matrix that is to be restored needs its size first.
package gonum

import (
	"gonum.org/v1/gonum/mat"

	"github.com/offstage-go/offstage/tensor"
)

// Matrix describes a matrix such as a [mat.Dense] as an F64 tensor of its rows
// and columns. For a transposed view, describe the matrix that it was made from.
func Matrix(m mat.RawMatrixer) tensor.Tensor {
	raw := m.RawMatrix()
	if raw.Rows == 0 || raw.Cols == 0 {
		return tensor.Of([]float64{}, raw.Rows, raw.Cols)
	}
	return tensor.Of(raw.Data, raw.Rows, raw.Cols).Strided(raw.Stride, 1)
}

// Vector describes a vector such as a [mat.VecDense] as a one-dimensional F64 tensor.
func Vector(v mat.RawVectorer) tensor.Tensor {
	raw := v.RawVector()
	if raw.N == 0 {
		return tensor.Of([]float64{}, 0)
	}
	return tensor.Of(raw.Data, raw.N).Strided(raw.Inc)
}
