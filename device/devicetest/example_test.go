package devicetest_test

import (
	"testing"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/device/devicetest"
)

// A backend's own test is this function, under a name such as TestConformance.
func Example() {
	_ = func(t *testing.T) {
		dev, err := device.Open("mps")
		if err != nil {
			t.Fatal(err)
		}
		devicetest.Run(t, dev)
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	}
}
