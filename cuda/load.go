//go:build cuda

package cuda

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"unsafe"

	_ "github.com/offstage-go/offstage" // link flags
)

// A Runtime describes the loaded CUDA runtime. Versions are CUDA's own numbers:
// 12080 is 12.8.
type Runtime struct {
	Path          string // of libcudart
	Version       int
	DriverVersion int // the newest CUDA version that the driver supports
	Devices       int // how many are visible; at least 1
}

// Load loads the runtime, or says why there is no usable GPU. It creates no
// context. The first outcome stands for the life of the process. Functions that
// need the runtime call Load themselves.
func Load() (Runtime, error) { return load() }

var load = sync.OnceValues(func() (Runtime, error) {
	if path := os.Getenv("OFFSTAGE_CUDART"); path != "" {
		lib, err := dlopen(path, false)
		if err != nil {
			return Runtime{}, fmt.Errorf("cuda: cannot load the runtime that OFFSTAGE_CUDART names: %w", err)
		}
		return start(lib, path)
	}

	// Runtime 13 needs a newer driver than 12, so one that fails is not the end.
	var failure error
	tried := map[unsafe.Pointer]bool{}
	for _, c := range candidates() {
		lib, err := dlopen(c.name, c.loadedOnly)
		if err != nil || tried[lib] {
			continue
		}
		tried[lib] = true
		rt, err := start(lib, c.name)
		if err == nil {
			return rt, nil
		}
		var e *Error
		if failure == nil || errors.As(failure, &e) && e.Code == C.ocu_cudaErrorInsufficientDriver {
			failure = err
		}
	}
	if failure == nil {
		failure = errors.New("cuda: found neither libcudart.so.13 nor libcudart.so.12: " +
			"install the CUDA runtime, add its folder to LD_LIBRARY_PATH, or name the file in OFFSTAGE_CUDART")
	}
	return Runtime{}, failure
})

type candidate struct {
	name       string
	loadedOnly bool
}

func candidates() []candidate {
	names := []string{"libcudart.so.13", "libcudart.so.12"}
	list := []candidate{{names[0], true}, {names[1], true}, {names[0], false}, {names[1], false}}
	for _, root := range []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH"), os.Getenv("CONDA_PREFIX"), "/usr/local/cuda"} {
		if root == "" {
			continue
		}
		for _, name := range names {
			list = append(list,
				candidate{name: filepath.Join(root, "lib64", name)},
				candidate{name: filepath.Join(root, "lib", name)})
		}
	}
	return list
}

// start binds a runtime library, and the driver behind it. A library is never
// unloaded, since it may have started threads.
func start(lib unsafe.Pointer, name string) (Runtime, error) {
	if missing := C.ocu_bind_runtime(lib); missing != nil {
		return Runtime{}, fmt.Errorf("cuda: %s is not a CUDA runtime 12 or 13: it lacks %s", name, C.GoString(missing))
	}
	rt := Runtime{Path: C.GoString(C.ocu_runtime_path())}
	var err error
	if rt.Devices, err = number(C.ocu_count()); err != nil {
		return Runtime{}, fmt.Errorf("%w, using %s%s", err, rt.Path, advice(err))
	}
	if rt.Devices == 0 {
		return Runtime{}, errors.New("cuda: no GPU is visible: check CUDA_VISIBLE_DEVICES")
	}
	if rt.Version, err = number(C.ocu_runtime_version()); err != nil {
		return Runtime{}, err
	}
	if major := rt.Version / 1000; major != 12 && major != 13 {
		return Runtime{}, fmt.Errorf("cuda: %s is runtime %d: name a libcudart of version 12 or 13 in OFFSTAGE_CUDART", rt.Path, major)
	}
	if rt.DriverVersion, err = number(C.ocu_driver_version()); err != nil {
		return Runtime{}, err
	}

	// The runtime has loaded its driver by now, and this finds the same copy.
	driver, err := dlopen("libcuda.so.1", false)
	if err != nil {
		return Runtime{}, fmt.Errorf("cuda: cannot load the NVIDIA driver: %w", err)
	}
	if missing := C.ocu_bind_driver(driver); missing != nil {
		return Runtime{}, fmt.Errorf("cuda: the NVIDIA driver lacks %s: update it", C.GoString(missing))
	}
	if err := check(C.ocu_init()); err != nil {
		return Runtime{}, err
	}
	return rt, nil
}

// advice gives the way out of a failure to count devices.
func advice(err error) string {
	var e *Error
	if !errors.As(err, &e) {
		return ""
	}
	switch e.Code {
	case C.ocu_cudaErrorInsufficientDriver:
		if version, err := number(C.ocu_driver_version()); err == nil && version > 0 {
			return ": update the NVIDIA driver, or name an older libcudart in OFFSTAGE_CUDART"
		}
		return ": no NVIDIA driver is installed, or this container was started without GPUs"
	case C.ocu_cudaErrorStubLibrary:
		return ": take the toolkit's stubs folder out of LD_LIBRARY_PATH"
	case C.ocu_cudaErrorNoDevice:
		return ": check CUDA_VISIBLE_DEVICES"
	}
	return ""
}

func dlopen(name string, loadedOnly bool) (unsafe.Pointer, error) {
	cname := C.CString(name)
	defer C.free(unsafe.Pointer(cname))
	var only C.int
	if loadedOnly {
		only = 1
	}
	var why [512]C.char
	lib := C.ocu_dlopen(cname, only, &why[0], C.size_t(len(why)))
	if lib == nil {
		return nil, errors.New(strings.TrimSpace(C.GoString(&why[0])))
	}
	return lib, nil
}
