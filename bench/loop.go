package bench

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/offstage-go/offstage/checkpoint"
	"github.com/offstage-go/offstage/device/driver"
)

// A loop stands in for training, with copies within the device as its kernels.
// Forward and backward read all the tensors several times, and the update
// overwrites them all. The host waits for each step, as it would for the loss.
type loop struct {
	read, update []driver.Copy
	passes       int // over the tensors, in forward and backward together
	steps        int // from one checkpoint to the next
}

// newLoop sizes the loop to this machine, as a user would choose an interval:
// forward and backward outlast the copy, and the steps outlast the write.
func (r *rig) newLoop(ctx context.Context) (*loop, error) {
	activations, err := r.alloc(r.total())
	if err != nil {
		return nil, err
	}
	l := &loop{}
	for i, buf := range r.tensors.bufs {
		if size := r.size(i); size > 0 {
			l.read = append(l.read, driver.Copy{Dst: activations.Addr() + uintptr(r.bounds[i]), Src: buf.Addr(), Size: size})
			l.update = append(l.update, driver.Copy{Dst: buf.Addr(), Src: r.packed.bufs[i].Addr(), Size: size})
		}
	}

	var pass, stall, durable time.Duration
	for range 2 { // the first time warms up
		for _, m := range []*model{r.tensors, r.packed} {
			if _, err := r.change(ctx, m); err != nil {
				return nil, err
			}
		}
		start := time.Now()
		if err := errors.Join(r.compute.Submit(driver.DeviceToDevice, l.read), r.compute.Synchronize()); err != nil {
			return nil, err
		}
		pass, start = time.Since(start), time.Now()
		save, err := r.saver.Save(ctx, r.saver.next(), r.tensors.state)
		if err != nil {
			return nil, err
		}
		stall = time.Since(start)
		if err := save.Wait(ctx); err != nil {
			return nil, err
		}
		durable = time.Since(start)
		if err := r.saver.clear(ctx); err != nil {
			return nil, err
		}
	}
	outlast := func(long, short time.Duration, least, most int) int {
		return min(max(int(math.Ceil(1.5*float64(long)/float64(max(short, 1)))), least), most)
	}
	l.passes = outlast(stall, pass, 3, 1000)
	l.steps = outlast(durable, time.Duration(l.passes+1)*pass, 2, 200)
	r.notef("A step reads the state %d times and then overwrites it, with a checkpoint every %d steps.", l.passes, l.steps)
	return l, nil
}

// A beginning starts a checkpoint, and holds training as long as its row should.
type beginning func(ctx context.Context, r *rig) (*checkpoint.Save, error)

func startOnly(ctx context.Context, r *rig) (*checkpoint.Save, error) {
	return r.saver.Start(ctx, r.saver.next(), r.tensors.state)
}

func saveOnly(ctx context.Context, r *rig) (*checkpoint.Save, error) {
	return r.saver.Save(ctx, r.saver.next(), r.tensors.state)
}

func saveAndWait(ctx context.Context, r *rig) (*checkpoint.Save, error) {
	save, err := saveOnly(ctx, r)
	if err != nil {
		return nil, err
	}
	return save, save.Wait(ctx)
}

// interval runs from one checkpoint to the next. It ends only when that
// checkpoint is durable, so that a write which outlasts it is charged to it.
func (r *rig) interval(ctx context.Context, begin beginning) (err error) {
	var save *checkpoint.Save
	if begin != nil {
		if save, err = begin(ctx, r); err != nil {
			return err
		}
	}
	for step := range r.loop.steps {
		for range r.loop.passes {
			err = errors.Join(err, r.compute.Submit(driver.DeviceToDevice, r.loop.read))
		}
		if step == 0 && save != nil { // after Save, there is nothing left to wait for
			err = errors.Join(err, save.Fence(ctx, r.compute))
		}
		if err == nil {
			err = r.compute.Submit(driver.DeviceToDevice, r.loop.update)
		}
		if err := errors.Join(err, r.compute.Synchronize(), ctx.Err()); err != nil {
			return err
		}
	}
	if save == nil {
		return nil
	}
	return save.Wait(ctx)
}

func stepTrials(begin beginning) func(context.Context, *rig) ([]*trial, error) {
	return func(_ context.Context, r *rig) ([]*trial, error) {
		var updated version
		return []*trial{{
			source: r.tensors,
			ready: func(ctx context.Context) (err error) {
				if updated, err = r.change(ctx, r.packed); err != nil || begin == nil {
					return err
				}
				return r.saver.clear(ctx)
			},
			act: func(ctx context.Context, c *clock) error {
				err := r.interval(ctx, begin)
				c.lap()
				c.laps[0] /= float64(r.loop.steps)
				return err
			},
			// The tensors must have been updated, and the checkpoint must not.
			check: func(ctx context.Context, want version) error {
				if err := r.check(ctx, updated, inBuffers(r.tensors.bufs)); err != nil || begin == nil {
					return err
				}
				return r.saver.check(ctx, want)
			},
		}}, nil
	}
}
