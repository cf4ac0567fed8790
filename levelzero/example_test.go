//go:build xpu

package levelzero_test

import (
	"errors"
	"fmt"
	"log"
	"unsafe"

	"github.com/offstage-go/offstage/levelzero"
)

// roundTrip sends text to the first GPU and back.
func roundTrip(text string) (back string, err error) {
	also := func(release func() error) { err = errors.Join(err, release()) }
	gpus, err := levelzero.Devices()
	if err != nil {
		return "", err
	}
	ctx, err := gpus[0].NewContext()
	if err != nil {
		return "", err
	}
	defer also(ctx.Close)

	n := len(text)
	onDevice, err := ctx.Alloc(n)
	if err != nil {
		return "", err
	}
	defer also(func() error { return ctx.Free(onDevice) })
	pinned, err := ctx.AllocHost(2 * n)
	if err != nil {
		return "", err
	}
	defer also(func() error { return ctx.FreeHost(pinned) })
	stream, err := ctx.NewStream()
	if err != nil {
		return "", err
	}
	defer also(stream.Close)

	copy(pinned, text)
	onHost := uintptr(unsafe.Pointer(&pinned[0]))
	err = errors.Join(
		stream.Copy([]levelzero.Copy{{Dst: onDevice, Src: onHost, Size: n}}),
		stream.Copy([]levelzero.Copy{{Dst: onHost + uintptr(n), Src: onDevice, Size: n}}),
		stream.Synchronize(),
	)
	return string(pinned[n:]), err
}

func Example() {
	back, err := roundTrip("weights")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(back)
	// Output: weights
}
