//go:build xpu

package levelzero

// #include "binding.h"
import "C"

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// A signal is a native event between one reset and the next. The device sets it
// once. It is reset only when nothing refers to it: no Event, no waiting
// goroutine, and no command that has yet to run.
type signal struct {
	handle C.uintptr_t
	refs   int         // guarded by the pool's mutex
	set    atomic.Bool // the host has seen it set
}

// A barrier is a queued command that sets one signal, perhaps after waiting for
// another. It holds a reference to each until the first is set, which is the only
// proof that the device is done with the second.
type barrier struct{ sets, awaits *signal }

// A signalPool recycles the native events of a context.
type signalPool struct {
	ctx *Context

	mu         sync.Mutex
	pools      []C.uintptr_t
	used, size int // slots of the newest native pool
	all, free  []*signal
	queued     []barrier
}

const firstPoolSize = 32

// get returns an unset signal with one reference.
func (p *signalPool) get() (*signal, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.free) == 0 && p.used == p.size {
		if err := p.refill(); err != nil {
			return nil, err
		}
	}
	if last := len(p.free) - 1; last >= 0 {
		s := p.free[last]
		if err := p.ctx.check("zeEventHostReset", C.oz_event_reset(s.handle)); err != nil {
			return nil, err
		}
		p.free = p.free[:last]
		s.refs = 1
		s.set.Store(false)
		return s, nil
	}
	var handle C.uintptr_t
	if err := p.ctx.check("zeEventCreate", C.oz_event_create(p.pools[len(p.pools)-1], C.uint32_t(p.used), &handle)); err != nil {
		return nil, err
	}
	p.used++
	s := &signal{handle: handle, refs: 1}
	p.all = append(p.all, s)
	return s, nil
}

// refill takes back the signals of barriers that have run. If those are few, it
// also adds a native pool, so that the scan costs little for each signal given out.
func (p *signalPool) refill() error {
	var failure error
	p.queued = slices.DeleteFunc(p.queued, func(b barrier) (ran bool) {
		if failure == nil {
			ran, failure = p.query(b.sets)
		}
		if ran {
			p.unref(b.sets)
			p.unref(b.awaits)
		}
		return ran
	})
	if failure != nil || len(p.free) > len(p.queued) {
		return failure
	}
	size := max(firstPoolSize, len(p.queued))
	var pool C.uintptr_t
	if err := p.ctx.check("zeEventPoolCreate", C.oz_pool_create(p.ctx.handle, p.ctx.device.handle, C.uint32_t(size), &pool)); err != nil {
		return err
	}
	p.pools, p.used, p.size = append(p.pools, pool), 0, size
	return nil
}

// track takes over one reference to the signal that a queued barrier awaits, and
// adds one to the signal that it sets.
func (p *signalPool) track(b barrier) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b.sets.refs++
	p.queued = append(p.queued, b)
}

func (p *signalPool) release(s *signal) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unref(s)
}

func (p *signalPool) unref(s *signal) {
	if s == nil {
		return
	}
	if s.refs--; s.refs == 0 {
		p.free = append(p.free, s)
	}
}

// query reports whether a signal, to which the caller has a reference, is set.
func (p *signalPool) query(s *signal) (bool, error) {
	if s.set.Load() {
		return true, nil
	}
	set, err := p.ctx.ready("zeEventHostSynchronize", C.oz_event_query(s.handle))
	if set {
		s.set.Store(true)
	}
	return set, err
}

func (p *signalPool) await(s *signal) error {
	return poll(func() (bool, error) { return p.query(s) })
}

// close destroys everything, once no command refers to it. If that cannot be
// known, a leak is the lesser harm.
func (p *signalPool) close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var errs []error
	for _, b := range p.queued {
		settled, err := insist(func() error { return p.await(b.sets) })
		if !settled {
			return err
		}
	}
	for _, s := range p.all {
		errs = append(errs, check("zeEventDestroy", C.oz_event_destroy(s.handle)))
	}
	for _, pool := range p.pools {
		errs = append(errs, check("zeEventPoolDestroy", C.oz_pool_destroy(pool)))
	}
	return errors.Join(errs...)
}

// poll waits for a condition. The driver's own waits spin, which would take a
// core from training, so this sleeps, for a small share of the time waited so far.
func poll(done func() (bool, error)) error {
	for began := time.Now(); ; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		// time.Sleep would round this up to a millisecond in an idle process.
		pause := syscall.NsecToTimespec(int64(min(10*time.Microsecond+time.Since(began)/64, time.Millisecond)))
		_ = syscall.Nanosleep(&pause, nil) // an interruption only shortens the pause
	}
}

// insist repeats a wait that fails, because its caller may next free the memory
// that the work uses. It returns the first failure, and whether the work is known
// to be over, by completion or with the device.
func insist(wait func() error) (settled bool, first error) {
	for attempt := range 8 {
		err := wait()
		if first == nil {
			first = err
		}
		if err == nil || errors.Is(err, ErrDeviceLost) {
			return true, first
		}
		time.Sleep(time.Millisecond << attempt)
	}
	return false, first
}
