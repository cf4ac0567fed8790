package stage

import (
	"context"
	"sync"
	"time"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/device/driver"
	"github.com/offstage-go/offstage/internal/hostmem"
)

// An outbound is the background half of a Transfer. Each chunk passes three
// stages, none of which waits for a later one except to get a slot:
//
//	pump      takes a slot and queues the device's copies into it
//	copyHost  adds the tensors that lie in host memory
//	drain     waits for the copies and gives the chunk to the sink
//
// Beside them, watch reports when the caller's memory is free.
type outbound struct {
	call
	s        *Stager
	t        *Transfer
	sink     Sink
	snapshot *Snapshot // if the sink is one
	state    *capture
	after    order
	aside    *device.Buffer // the volatile tensors' copies
	turns    turns
	unwatch  func() bool

	plan   Plan
	direct bool // the slots are the snapshot itself
	parked []parked

	starved chan struct{} // closed once the pump has had to wait for a slot
	starve  func()

	queued     func() // says that every copy which reads the caller's device memory is queued
	hostCopied func() // says that every host tensor is copied
}

// A flight is a chunk on its way.
type flight struct {
	Chunk
	slot   *region
	moves  *moves
	copied *device.Event // nil if nobody need wait for the device
}

func (o *outbound) run() {
	s, t := o.s, o.t
	var sourced, copying, rest sync.WaitGroup
	sourced.Add(2)
	o.queued, o.hostCopied = sync.OnceFunc(sourced.Done), sync.OnceFunc(sourced.Done)
	o.starved = make(chan struct{})
	o.starve = sync.OnceFunc(func() { close(o.starved) })
	copiesEnded := make(chan struct{})
	rest.Go(func() { o.watch(&sourced, copiesEnded) })

	err := o.awaitTurn()
	if err == nil {
		err = o.prepare()
	}
	if err == nil {
		err = o.park()
	}
	passTurn := sync.OnceFunc(o.turns.queueing.end)
	if t.fail(err); err == nil {
		count, _ := o.state.cuts(o.plan.ChunkSize)
		pumped, copied := make(chan *flight, min(count, maxFlights)), make(chan *flight, min(count, maxFlights))
		copying.Go(func() { o.copyHost(pumped, copied) })
		rest.Go(func() { o.drain(copied) })
		t.fail(o.pump(pumped))
		close(pumped)
		t.fail(s.events.finish(s.link, passTurn))
	}
	passTurn()
	if len(o.parked) > 0 {
		t.fail(s.within.Synchronize()) // still busy only after a failure
	}
	if o.aside != nil && t.cause() != nil {
		t.fail(s.urgent.Synchronize())
	}
	o.queued()
	copying.Wait()
	o.hostCopied()
	close(copiesEnded)
	o.turns.copying.end()
	rest.Wait()
	o.finish()
}

// maxFlights bounds the queues between the stages, far above any budget in use.
const maxFlights = 1 << 16

func (o *outbound) awaitTurn() error {
	if o.s.opts.DeviceBudget > 0 {
		return o.turns.copying.await(o.t.work) // the spare memory has one owner
	}
	return o.turns.queueing.await(o.t.work)
}

func (o *outbound) prepare() (err error) {
	if o.snapshot != nil {
		return o.prepareSnapshot()
	}
	o.plan = o.s.planSlots(o.state, o.outward(o.s, o.state), allSlots)
	return nil
}

func (o *outbound) pump(out chan<- *flight) error {
	s := o.s
	if o.state.hostBytes < o.state.size {
		if err := o.after.holdBack(s.link); err != nil {
			return err
		}
	}
	count, _ := o.state.cuts(o.plan.ChunkSize)
	firstParked, i := count-len(o.parked), 0
	for at := range o.state.eachCut(o.plan.ChunkSize) {
		if i == firstParked {
			if err := o.recordFence(); err != nil {
				return err
			}
		}
		var m *moves
		if i < firstParked {
			m = o.state.moves(at)
		} else {
			m = o.parked[i-firstParked].unpark()
		}
		f, err := o.launch(at, m)
		if f != nil {
			out <- f
		}
		if err != nil {
			return err
		}
		i++
	}
	if len(o.parked) == 0 {
		return o.recordFence()
	}
	return nil
}

// launch finds a chunk its memory and queues the device's copies. If that fails
// with a slot taken, the flight still comes back, for the slot to be returned.
func (o *outbound) launch(at cut, m *moves) (f *flight, err error) {
	s := o.s
	if err := context.Cause(o.t.work); err != nil {
		return nil, err
	}
	f = &flight{Chunk: Chunk{Part: at.part, Offset: at.offset}, moves: m}
	if o.direct {
		f.Data, err = o.snapshot.landing(at)
	} else if f.slot, err = s.pool.takeSlot(o.t.work, o.starve); err == nil {
		f.Data = f.slot.mem[:at.size:at.size]
		o.t.noteShortage(f.slot.shortOf)
	}
	if err != nil {
		return nil, err
	}
	if len(m.device) == 0 {
		return f, nil
	}
	err = o.submit(m, s.link, driver.DeviceToHost, hostmem.Addr(f.Data))
	if err == nil && (!o.direct || len(m.reorders) > 0) {
		f.copied, err = s.events.record(s.link)
	}
	if err != nil {
		// The later stages must see the failure, and the slot must be quiet.
		o.t.fail(err)
		o.t.fail(s.link.Synchronize())
	}
	return f, err
}

func (o *outbound) submit(m *moves, stream *device.Stream, dir driver.Direction, chunk uintptr) error {
	if err := m.submit(stream, dir, chunk); err != nil || !o.s.opts.Blocking {
		return err
	}
	return stream.Synchronize()
}

// recordFence marks the point on the link after which nothing reads the caller's
// device memory.
func (o *outbound) recordFence() error {
	s := o.s
	if len(o.parked) > 0 {
		parked, err := s.events.record(s.within)
		if err != nil {
			return err
		}
		defer s.events.put(parked)
		if err := s.link.Wait(parked); err != nil {
			return err
		}
	}
	fence, err := s.events.record(s.link)
	if err != nil {
		return err
	}
	o.t.locked(func() { o.t.fence = fence })
	o.queued()
	return nil
}

func (o *outbound) copyHost(in <-chan *flight, out chan<- *flight) {
	defer close(out)
	left := o.state.owed
	if left > 0 {
		o.t.fail(o.after.await())
	}
	if left > 0 && o.t.work.Err() == nil {
		left -= o.cloneParked()
	}
	if left == 0 {
		o.hostCopied()
	}
	for f := range in {
		if len(f.moves.host) > 0 && o.t.work.Err() == nil {
			f.moves.copyHost(f.Data, true)
			if left -= f.moves.owed; left == 0 {
				o.hostCopied()
			}
		}
		out <- f
	}
}

func (o *outbound) drain(in <-chan *flight) {
	t := o.t
	defer o.s.dev.StartRange("stage.drain").End()
	t.fail(o.sink.Begin(t.work, o.plan))
	var workers sync.WaitGroup
	for i := range min(o.plan.Workers, cap(in)) {
		workers.Go(func() {
			// While the cores are the copy engine, a worker's time is training's.
			// So one works alone, unless the copy has to wait for slots.
			if i > 0 && o.snapshot == nil && (o.state.owed > 0 || o.s.dev.Type() == "cpu") {
				select {
				case <-t.staged:
				case <-t.work.Done():
				case <-o.starved:
				}
			}
			for f := range in {
				o.deliver(f)
			}
		})
	}
	workers.Wait()
}

func (o *outbound) deliver(f *flight) {
	s, t := o.s, o.t
	if f.copied != nil {
		if err := f.copied.Synchronize(); err != nil {
			t.fail(err)
			t.fail(s.link.Synchronize())
		}
		s.events.put(f.copied)
	}
	if t.work.Err() == nil {
		f.moves.reorder(f.Data, true)
		if !o.direct {
			t.fail(o.sink.Write(t.work, f.Chunk))
		}
	}
	f.moves.recycle()
	if f.slot != nil {
		s.pool.returnSlot(f.slot)
	}
}

// watch reports the end of staging. Success needs the fence to be complete. A
// failure needs every copy to have ended, whatever became of it.
func (o *outbound) watch(sourced *sync.WaitGroup, copiesEnded <-chan struct{}) {
	t := o.t
	defer o.s.dev.StartRange("stage.copy").End()
	sourced.Wait()
	fence := t.fence
	if t.cause() == nil {
		close(t.fenceable)
		t.fail(fence.Synchronize())
	}
	t.locked(func() {
		t.checkCaller()
		t.caller, t.fence, t.stagedErr = nil, nil, t.err
		if t.err == nil {
			t.stats.Staged = time.Since(t.began)
		}
	})
	o.unwatch()
	o.s.events.put(fence)
	if t.stagedErr != nil {
		<-copiesEnded
	}
	o.letGo()
	close(t.staged)
}

func (o *outbound) finish() {
	s, t := o.s, o.t
	s.events.put(o.after...)
	if o.snapshot != nil && o.snapshot.arena != nil {
		t.noteShortage(o.snapshot.arena.shortOf)
	}
	if o.plan.Slots > 0 {
		t.noteShortage(s.pool.slotShortage())
	}
	pinned := s.pool.pinnedBytes()
	t.locked(func() {
		t.stats.PinnedBytes = pinned
		if t.err == nil {
			t.stats.Total = time.Since(t.began)
		}
	})
	if t.cause() != nil {
		if o.snapshot != nil {
			o.snapshot.giveBack()
		}
		s.noteFailure(t)
	}
	t.stop(context.Canceled)
	close(t.done)
	s.active.Done()
}
