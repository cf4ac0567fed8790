//go:build cuda

package main

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/offstage-go/offstage/cuda"
	"github.com/offstage-go/offstage/device"
)

func init() { frameworks["cuda"] = startCUDA }

// A cudaFramework calls the CUDA runtime itself.
type cudaFramework struct {
	gpu     *cuda.Device
	stream  *cuda.Stream
	weights uintptr
	updates []byte
}

// For brevity, an error leaves what came before it to the end of the process.
func startCUDA() (_ framework, err error) {
	var f cudaFramework
	if f.gpu, err = cuda.Open(0); err != nil {
		return nil, err
	}
	if f.stream, err = f.gpu.NewStream(); err != nil {
		return nil, err
	}
	if f.weights, err = f.gpu.Alloc(size); err != nil {
		return nil, err
	}
	if f.updates, err = f.gpu.AllocHost(lastStep * size); err != nil {
		return nil, err
	}
	fillUpdates(f.updates)
	return &f, nil
}

// Device needs only the index, since all users of the CUDA runtime share a context.
func (f *cudaFramework) Device() (*device.Device, error) {
	return device.Open(fmt.Sprintf("cuda:%d", f.gpu.Index()))
}

func (f *cudaFramework) Weights() uintptr { return f.weights }
func (f *cudaFramework) Stream() uintptr  { return f.stream.Handle() }

func (f *cudaFramework) Update(step int64) error {
	src := uintptr(unsafe.Pointer(&f.updates[(step-1)*size]))
	return f.stream.Copy(cuda.HostToDevice, []cuda.Copy{{Dst: f.weights, Src: src, Size: size}})
}

func (f *cudaFramework) Close() error {
	return errors.Join(f.stream.Synchronize(), f.stream.Close(), f.gpu.Free(f.weights), f.gpu.FreeHost(f.updates))
}
