package memtrack_test

import (
	"fmt"
	"log"
	"os"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/memtrack"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	dev := must(device.Open("cpu"))
	defer func() { _ = dev.Close() }() // which frees the buffers

	tracker := memtrack.New(memtrack.Options{}, dev)
	defer tracker.Close()
	must(dev.Alloc(4<<20, memtrack.Parameter.Label()))

	encoder := tracker.Module("encoder", memtrack.Forward)
	matmul := tracker.Op("matmul")
	must(dev.Alloc(12 << 20)) // an activation, because of the phase
	matmul.End()
	encoder.End()

	if err := tracker.Report().WriteDevices(os.Stdout, memtrack.MiB); err != nil {
		log.Fatal(err)
	}
	// Output:
	// device  MiB      parameter  buffer  gradient  activation  temporary  optimizer  staging  other  total
	// cpu     current       4.00       0         0       12.00          0          0        0      0  16.00
	// cpu     peak          4.00       0         0       12.00          0          0        0      0  16.00
	// host    current          0       0         0           0          0          0        0      0      0
	// host    peak             0       0         0           0          0          0        0      0      0
}

func ExampleEnterSlice() {
	tracker := memtrack.New(memtrack.Options{})
	embedding := make([]float32, 1000)
	for _, weights := range [][]float32{embedding, embedding} { // tied
		remove := must(memtrack.EnterSlice(tracker, memtrack.Parameter, weights))
		defer remove()
	}
	fmt.Println(tracker.Current(memtrack.Host).Parameter)
	// Output: 4000
}
