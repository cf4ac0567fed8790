// Foreign checkpoints a runtime that owns its device memory and its stream, as a
// training framework does. Offstage borrows both, copies while the next step's
// forward and backward passes run, and holds back only the update.
//
//	go run -tags cuda ./examples/foreign runs/foreign
//	go run -tags xpu ./examples/foreign runs/foreign
//
// It resumes from the newest step in that folder.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/tensor"
)

const (
	rows, columns = 512, 512
	size          = rows * columns * 4
	lastStep      = 8
)

// A framework is the other runtime. It knows nothing of Offstage but for Device.
type framework interface {
	// Device opens, for Offstage, the device that the framework works on.
	Device() (*device.Device, error)

	Weights() uintptr // the address of size bytes of device memory
	Stream() uintptr  // the vendor's handle of the stream that computes on them

	// Update queues a change to the weights, and does not wait for it.
	Update(step int64) error

	Close() error
}

// frameworks has one for each build tag.
var frameworks = map[string]func() (framework, error){}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: foreign ROOT")
	}
	why := errors.New("this example needs a GPU, and the build tag cuda or xpu")
	for _, start := range frameworks {
		fw, err := start()
		if err != nil {
			why = errors.Join(why, err)
			continue
		}
		if err := errors.Join(train(context.Background(), fw, os.Args[1], lastStep, os.Stdout), fw.Close()); err != nil {
			log.Fatal(err)
		}
		return
	}
	log.Fatal(why)
}

func train(ctx context.Context, fw framework, root string, last int64, out io.Writer) (err error) {
	dev, err := fw.Device()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()

	weights, err := dev.Wrap(fw.Weights(), size)
	if err != nil {
		return err
	}
	compute, err := dev.WrapStream(fw.Stream())
	if err != nil {
		return err
	}
	state := tensor.State{
		Tensors: map[string]tensor.Tensor{"weights": tensor.On(weights, tensor.F32, rows, columns)},
		After:   []*device.Stream{compute},
	}

	ckpt, err := checkpoint.Open(ctx, root, checkpoint.Options{Device: dev, Keep: 4})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, ckpt.Close()) }()

	done, err := ckpt.Restore(ctx, state)
	if errors.Is(err, checkpoint.ErrNoCheckpoint) {
		done = 0
	} else if err != nil {
		return err
	}
	fmt.Fprintf(out, "training on %s after step %d\n", dev, done)

	var save *checkpoint.Save
	for step := done + 1; step <= last; step++ {
		// Forward and backward go here. They only read the weights, so they run
		// beside the last step's copy.
		if save != nil {
			if err := save.Fence(ctx, compute); err != nil {
				return err
			}
		}
		if err := fw.Update(step); err != nil {
			return err
		}
		if save, err = ckpt.Start(ctx, step, state); err != nil {
			return err
		}
	}
	return nil
}
