package driver_test

import (
	"errors"
	"fmt"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/device/driver"
)

// absent is a backend on a host that lacks its vendor's runtime.
type absent struct{}

var errNoRuntime = errors.New("libacme.so is not installed")

func (absent) Devices() ([]driver.Info, error) { return nil, errNoRuntime }
func (absent) Open(int) (driver.Device, error) { return nil, errNoRuntime }

// A backend with no devices says why, and whoever asks for it gets that reason.
func ExampleBackend() {
	device.Register(device.Strategy{Name: "acme", Priority: 80, Collective: "gloo", Backend: absent{}})

	_, err := device.Open("acme")
	fmt.Println(err)
	// Output: device acme:0: libacme.so is not installed
}
