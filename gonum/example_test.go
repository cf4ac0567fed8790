package gonum_test

import (
	"fmt"

	"gonum.org/v1/gonum/mat"

	"github.com/offstage-go/offstage/gonum"
	"github.com/offstage-go/offstage/tensor"
)

func Example() {
	weight, bias := mat.NewDense(4, 3, nil), mat.NewVecDense(3, nil)

	// Give this state to a checkpointer's Save and Restore.
	state := tensor.State{Tensors: map[string]tensor.Tensor{
		"weight": gonum.Matrix(weight),
		"bias":   gonum.Vector(bias),
		"corner": gonum.Matrix(weight.Slice(2, 4, 1, 3).(*mat.Dense)),
	}}

	corner := state.Tensors["corner"]
	fmt.Println(corner.DType(), corner.Shape(), corner.Size(), "bytes")
	// Output: F64 [2 2] 32 bytes
}
