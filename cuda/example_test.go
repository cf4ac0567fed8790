//go:build cuda

package cuda_test

import (
	"errors"
	"fmt"
	"log"
	"unsafe"

	"github.com/offstage-go/offstage/cuda"
)

// This sends a word to the GPU and brings it back beside itself.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	dev, err := cuda.Open(0)
	check(err)
	stream, err := dev.NewStream()
	check(err)
	onDevice, err := dev.Alloc(4)
	check(err)
	pinned, err := dev.AllocHost(8)
	check(err)

	copy(pinned, "echo")
	onHost := uintptr(unsafe.Pointer(&pinned[0]))
	check(stream.Copy(cuda.HostToDevice, []cuda.Copy{{Dst: onDevice, Src: onHost, Size: 4}}))
	check(stream.Copy(cuda.DeviceToHost, []cuda.Copy{{Dst: onHost + 4, Src: onDevice, Size: 4}}))
	check(stream.Synchronize())
	fmt.Println(string(pinned))

	check(errors.Join(dev.FreeHost(pinned), dev.Free(onDevice), stream.Close()))
	// Output: echoecho
}
