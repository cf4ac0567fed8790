package stage_test

import (
	"context"
	"fmt"
	"log"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/stage"
	"github.com/offstage-go/offstage/tensor"
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	dev, err := device.Current()
	must(err)
	defer func() { must(dev.Close()) }()
	buf, err := dev.Alloc(6)
	must(err)
	must(dev.Upload(buf, []byte{1, 2, 3, 4, 5, 6}))
	state := tensor.State{Tensors: map[string]tensor.Tensor{
		"model.w": tensor.On(buf, tensor.U8, 3, 2).Strided(1, 3), // transposed
	}}

	s, err := stage.New(dev, stage.Options{})
	must(err)
	snap, err := s.Snapshot(ctx, state) // starts the copy
	must(err)
	must(snap.Staged(ctx))          // the tensors may change again
	b, err := snap.Bytes("model.w") // row-major, and valid until Release
	must(err)
	fmt.Printf("%d\n", b)
	snap.Release()
	must(s.Close())
	// Output: [1 4 2 5 3 6]
}
