//go:build xpu

package main

import (
	"errors"
	"unsafe"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/device/driver"
	"github.com/offstage-go/offstage/levelzero"
)

func init() { frameworks["xpu"] = startXPU }

// An xpuFramework has a Level Zero context of its own, as SYCL does.
type xpuFramework struct {
	gpu     *levelzero.Device
	context *levelzero.Context
	stream  *levelzero.Stream
	weights uintptr
	updates []byte
}

// For brevity, an error leaves what came before it to the end of the process.
func startXPU() (framework, error) {
	gpus, err := levelzero.Devices()
	if err != nil {
		return nil, err
	}
	f := xpuFramework{gpu: gpus[0]}
	if f.context, err = f.gpu.NewContext(); err != nil {
		return nil, err
	}
	if f.stream, err = f.context.NewStream(); err != nil {
		return nil, err
	}
	if f.weights, err = f.context.Alloc(size); err != nil {
		return nil, err
	}
	if f.updates, err = f.context.AllocHost(lastStep * size); err != nil {
		return nil, err
	}
	fillUpdates(f.updates)
	return &f, nil
}

// Device adopts the framework's context, outside which its memory means nothing.
func (f *xpuFramework) Device() (*device.Device, error) {
	return device.Adopt("xpu", driver.Handles{Context: f.context.Handle(), Device: f.gpu.Handle()})
}

func (f *xpuFramework) Weights() uintptr { return f.weights }
func (f *xpuFramework) Stream() uintptr  { return f.stream.Handle() }

func (f *xpuFramework) Update(step int64) error {
	src := uintptr(unsafe.Pointer(&f.updates[(step-1)*size]))
	return f.stream.Copy([]levelzero.Copy{{Dst: f.weights, Src: src, Size: size}})
}

func (f *xpuFramework) Close() error {
	return errors.Join(f.stream.Synchronize(), f.stream.Close(), f.context.Free(f.weights), f.context.FreeHost(f.updates), f.context.Close())
}
