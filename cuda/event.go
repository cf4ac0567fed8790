//go:build cuda

package cuda

// #include "shim.h"
import "C"

import (
	"errors"
	"sync/atomic"
)

// An Event marks a point in a stream. One that was never recorded is complete.
// Goroutines may share it, but must not close it while another is using it.
type Event struct {
	dev    *Device
	handle C.uintptr_t
	closed atomic.Bool
}

// NewEvent returns an event that keeps no time, and whose waiters sleep.
func (d *Device) NewEvent() (*Event, error) {
	r := C.ocu_event_create(d.ctx)
	if err := check(r); err != nil {
		return nil, err
	}
	return &Event{dev: d, handle: r.value}, nil
}

func (e *Event) use() (C.uintptr_t, error) {
	if e == nil || e.closed.Load() {
		return 0, errors.New("cuda: the event is nil or closed")
	}
	return e.handle, nil
}

// Handle returns the cudaEvent_t, which is also a CUevent.
func (e *Event) Handle() uintptr { return uintptr(e.handle) }

// Query reports whether the event is complete.
func (e *Event) Query() (bool, error) {
	event, err := e.use()
	if err != nil {
		return false, err
	}
	return ready(C.ocu_event_query(e.dev.ctx, event))
}

// Synchronize blocks until the event is complete.
func (e *Event) Synchronize() error {
	event, err := e.use()
	if err != nil {
		return err
	}
	return check(C.ocu_event_synchronize(e.dev.ctx, event))
}

// Close releases the event, complete or not, without blocking or affecting the
// streams that wait for it. Closing again does nothing.
func (e *Event) Close() error {
	if e.closed.Swap(true) {
		return nil
	}
	return check(C.ocu_event_destroy(e.dev.ctx, e.handle))
}
