package stage_test

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/internal/testdev"
	"github.com/offstage-go/offstage/stage"
	"github.com/offstage-go/offstage/tensor"
)

var errSink = errors.New("the sink is full")

func failingTape() *tape {
	return &tape{before: func(context.Context, stage.Chunk) error { return errSink }}
}

func is(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("error = %v, want %v", err, want)
	}
}

// keepBusy queues enough work that what comes next on the stream runs late.
func keepBusy(t *testing.T, dev *device.Device, stream *device.Stream) {
	t.Helper()
	a, b := upload(t, dev, make([]byte, 4<<20)), upload(t, dev, make([]byte, 4<<20))
	for range 16 {
		check(t, stream.Copy(a, b))
	}
}

// inBubble runs a test on the CPU, where synctest.Wait shows that the stager has
// gone as far as it can.
func inBubble(t *testing.T, test func(t *testing.T, dev *device.Device, compute *device.Stream)) {
	synctest.Test(t, func(t *testing.T) {
		dev := testdev.Open(t, "cpu")
		test(t, dev, newStream(t, dev))
	})
}

// pending starts f and checks that it cannot end yet.
func pending(t *testing.T, what string, f func() error) <-chan error {
	t.Helper()
	result := make(chan error, 1)
	go func() { result <- f() }()
	if synctest.Wait(); len(result) > 0 {
		t.Fatalf("%s returned early, with error %v", what, <-result)
	}
	return result
}

func TestCopiesFollowQueuedWork(t *testing.T) {
	for name, opts := range map[string]stage.Options{"direct": {}, "slots": {Pageable: true}, "spare": {DeviceBudget: 1 << 20}} {
		t.Run(name, func(t *testing.T) {
			testdev.Each(t, func(t *testing.T, dev *device.Device) {
				s, compute := newStager(t, dev, opts), newStream(t, dev)
				buf := upload(t, dev, noise(0, 50_000))
				for i, after := range [][]*device.Stream{{compute}, {newStream(t, dev), compute}, nil} {
					want := noise(uint64(i+1), buf.Len())
					update := upload(t, dev, want)
					keepBusy(t, dev, compute)
					check(t, compute.Copy(buf, update))
					holds(t, snapshot(t, s, oneTensor(buf, after...)), "w", want)
				}
			})
		})
	}
}

func TestNothingIsVisibleBeforeItsWork(t *testing.T) {
	inBubble(t, func(t *testing.T, dev *device.Device, compute *device.Stream) {
		buf, host := upload(t, dev, noise(1, 5000)), noise(2, 5000)
		s := newStager(t, dev, stage.Options{})
		release := holdStream(t, compute)
		check(t, compute.Run(func() { copy(buf.Bytes(), noise(3, 5000)); copy(host, noise(4, 5000)) }))

		onDevice, onHost := &tape{}, &tape{}
		first, err := s.Stream(t.Context(), oneTensor(buf, compute), onDevice)
		check(t, err)
		state := tensor.State{Tensors: map[string]tensor.Tensor{"h": tensor.Of(host, 5000)}, After: []*device.Stream{compute}}
		staged := pending(t, "Staged", func() error { return first.Staged(t.Context()) })
		other, err := newStager(t, dev, stage.Options{}).Stream(t.Context(), state, onHost)
		check(t, err)
		fenced := pending(t, "Fence with a Go slice", func() error { return other.Fence(t.Context(), compute) })

		release()
		check(t, errors.Join(<-staged, <-fenced, first.Wait(t.Context()), other.Wait(t.Context())))
		sameBytes(t, "w", noise(3, 5000), onDevice.bytes("w"))
		sameBytes(t, "h", noise(4, 5000), onHost.bytes("h"))
	})
}

func TestLaterWorkDoesNotHoldUpTheCopy(t *testing.T) {
	inBubble(t, func(t *testing.T, dev *device.Device, compute *device.Stream) {
		s, unrelated := newStager(t, dev, stage.Options{}), newStream(t, dev)
		holdStream(t, unrelated)
		before := holdStream(t, compute)
		snap := snapshot(t, s, oneTensor(upload(t, dev, noise(1, 5000)), compute))
		after := holdStream(t, compute)
		before()
		holds(t, snap, "w", noise(1, 5000))
		after()
	})
}

func TestSnapshotNeverAliases(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		buf, host := upload(t, dev, noise(1, 5000)), noise(2, 5000)
		state := oneTensor(buf)
		state.Tensors["h"] = tensor.Of(host, 5000)
		snap := snapshot(t, newStager(t, dev, stage.Options{}), state)
		check(t, snap.Staged(t.Context()))
		clear(host)
		check(t, dev.Upload(buf, host))
		holds(t, snap, "w", noise(1, 5000))
		holds(t, snap, "h", noise(2, 5000))
	})
}

func TestFenceHoldsTheStreamAndFreesTheHost(t *testing.T) {
	inBubble(t, func(t *testing.T, dev *device.Device, compute *device.Stream) {
		buf, update := upload(t, dev, noise(1, 50_000)), newStream(t, dev)
		s := newStager(t, dev, stage.Options{ChunkSize: 4096})
		release := holdStream(t, compute)
		ctx, cancel := context.WithCancel(t.Context())
		kept := &tape{}
		transfer, err := s.Stream(ctx, oneTensor(buf, compute), kept)
		check(t, err)
		check(t, transfer.Fence(t.Context(), update)) // though no copy can have run
		cancel()
		check(t, update.Run(func() { clear(buf.Bytes()) }))
		updated := pending(t, "the fenced stream", update.Synchronize)
		release()
		check(t, errors.Join(<-updated, transfer.Wait(t.Context())))
		sameBytes(t, "w", noise(1, 50_000), kept.bytes("w"))
	})
}

func TestUpdatesBehindAFence(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		for _, opts := range []stage.Options{{}, {Budget: 16 << 10}, {Budget: 16 << 10, DeviceBudget: 60_000}} {
			s, compute := newStager(t, dev, opts), newStream(t, dev)
			buf := upload(t, dev, noise(0, 100_000))
			var tapes []*tape
			for step := range uint64(4) {
				update := upload(t, dev, noise(step+1, buf.Len()))
				tapes = append(tapes, &tape{})
				transfer, err := s.Stream(t.Context(), oneTensor(buf, compute), tapes[step])
				check(t, err)
				check(t, transfer.Fence(t.Context(), compute))
				check(t, compute.Copy(buf, update))
			}
			check(t, s.Close())
			for step, kept := range tapes {
				sameBytes(t, "w", noise(uint64(step), buf.Len()), kept.bytes("w"))
			}
		}
	})
}

func TestVolatileTensorsPrecedeLaterWork(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		for _, named := range []bool{true, false} {
			s, compute := newStager(t, dev, stage.Options{Budget: 8192}), newStream(t, dev)
			stats, host, zeros := upload(t, dev, noise(1, 600)), noise(2, 600), upload(t, dev, make([]byte, 600))
			state := oneTensor(upload(t, dev, noise(3, 50_000)))
			if named {
				state.After = []*device.Stream{compute}
			}
			// These sort last, so that the held sink keeps them from the link.
			state.Tensors["z.device"] = tensor.On(stats, tensor.U8, 600).Volatile()
			state.Tensors["z.host"] = tensor.Of(host, 600).Volatile()
			kept, _, release := heldTape(t)
			transfer, err := s.Stream(t.Context(), state, kept)
			check(t, err)

			clear(host)
			check(t, errors.Join(compute.Copy(stats, zeros), compute.Synchronize()))
			release()
			check(t, transfer.Wait(t.Context()))
			sameBytes(t, "device", noise(1, 600), kept.bytes("z.device"))
			sameBytes(t, "host", noise(2, 600), kept.bytes("z.host"))
		}
	})
}

func TestVolatileCopyHoldsBackEveryNamedStream(t *testing.T) {
	inBubble(t, func(t *testing.T, dev *device.Device, compute *device.Stream) {
		s, slow, buf := newStager(t, dev, stage.Options{}), newStream(t, dev), upload(t, dev, noise(1, 600))
		release := holdStream(t, slow)
		state := oneTensor(buf, compute, slow)
		state.Tensors["w"] = state.Tensors["w"].Volatile()
		snap := snapshot(t, s, state)
		check(t, compute.Run(func() { clear(buf.Bytes()) }))
		synctest.Wait()
		release()
		holds(t, snap, "w", noise(1, 600))
	})
}

func TestStagingOutrunsTheSinkWithBudgetOrSpare(t *testing.T) {
	for name, opts := range map[string]stage.Options{
		"default budget": {ChunkSize: 4096},
		"spare":          {Budget: 8192, DeviceBudget: 1 << 20},
		"partly spare":   {Budget: 64 << 10, DeviceBudget: 40 << 10},
	} {
		t.Run(name, func(t *testing.T) {
			testdev.Each(t, func(t *testing.T, dev *device.Device) {
				s, buf := newStager(t, dev, opts), upload(t, dev, noise(1, 100<<10))
				kept, _, release := heldTape(t)
				ctx, cancel := context.WithCancel(t.Context())
				transfer, err := s.Stream(ctx, oneTensor(buf), kept)
				check(t, err)
				check(t, transfer.Staged(t.Context()))
				cancel() // too late to matter
				check(t, dev.Upload(buf, make([]byte, buf.Len())))
				release()
				check(t, transfer.Wait(t.Context()))
				sameBytes(t, "w", noise(1, 100<<10), kept.bytes("w"))
			})
		})
	}
}

func TestALaterTransferWaitsForSpace(t *testing.T) {
	for _, spare := range []int64{0, 1 << 20} {
		inBubble(t, func(t *testing.T, dev *device.Device, _ *device.Stream) {
			s := newStager(t, dev, stage.Options{Budget: 32 << 10, DeviceBudget: spare})
			size := 32<<10 + int(spare/16)
			buf := upload(t, dev, noise(1, size))
			slow, _, release := heldTape(t)
			first, err := s.Stream(t.Context(), oneTensor(buf), slow)
			check(t, err)
			check(t, first.Staged(t.Context()))

			check(t, dev.Upload(buf, noise(2, size)))
			fast := &tape{}
			second, err := s.Stream(t.Context(), oneTensor(buf), fast)
			check(t, err)
			staged := pending(t, "the second Staged", func() error { return second.Staged(t.Context()) })
			release()
			check(t, errors.Join(<-staged, first.Wait(t.Context()), second.Wait(t.Context())))
			sameBytes(t, "first", noise(1, size), slow.bytes("w"))
			sameBytes(t, "second", noise(2, size), fast.bytes("w"))
			if pinned := second.Stats().PinnedBytes; pinned != 32<<10 {
				t.Errorf("%d bytes are pinned, want the budget", pinned)
			}
		})
	}
}

func TestHeldSnapshotsKeepTheirBytesWithinTheBudget(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		const size = 64 << 10
		s, buf := newStager(t, dev, stage.Options{Budget: size}), upload(t, dev, make([]byte, size))
		var snaps []*stage.Snapshot
		for i := range uint64(3) {
			check(t, dev.Upload(buf, noise(i, size)))
			snaps = append(snaps, snapshot(t, s, oneTensor(buf)))
			check(t, snaps[i].Wait(t.Context()))
			if stats := snaps[i].Stats(); stats.PinnedBytes > size || (stats.Degraded != nil) != (i > 0) {
				t.Errorf("snapshot %d: %+v", i, stats)
			}
		}
		for i, snap := range snaps {
			holds(t, snap, "w", noise(uint64(i), size))
			snap.Release()
		}
		transfer, err := s.Stream(t.Context(), oneTensor(buf), &tape{})
		check(t, err)
		check(t, errors.Join(transfer.Wait(t.Context()), transfer.Stats().Degraded))
	})
}

func TestAddressesAndValuesAreReadInEachCall(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		s := newStager(t, dev, stage.Options{Budget: 8192})
		var layouts []*stage.Layout
		for step := range uint64(3) {
			state := oneTensor(upload(t, dev, noise(step, 50_000)))
			counter := step
			state.Values = map[string]any{"step": &counter}
			kept, _, release := heldTape(t)
			transfer, err := s.Stream(t.Context(), state, kept)
			check(t, err)
			counter = 1000
			clear(state.Tensors)
			release()
			check(t, transfer.Wait(t.Context()))
			sameBytes(t, "w", noise(step, 50_000), kept.bytes("w"))
			if diff := cmp.Diff(map[string]json.RawMessage{"step": {'0' + byte(step)}}, transfer.Values()); diff != "" {
				t.Error(diff)
			}
			layouts = append(layouts, kept.plan.Layout)
		}
		if layouts[0] != layouts[2] {
			t.Error("the layout was made again")
		}
	})
}

func TestRestoreSetsValuesLastOrNotAtAll(t *testing.T) {
	dev := testdev.Open(t, "cpu")
	rng, w := rand.NewPCG(1, 2), []float32{1, 2}
	state := tensor.State{Tensors: map[string]tensor.Tensor{"w": tensor.Of(w, 2)}, Values: map[string]any{"rng": rng}}
	snap := snapshot(t, newStager(t, dev, stage.Options{InCaller: true}), state)
	first := rng.Uint64()
	w[0] = 7

	state.Tensors["new"] = tensor.Of([]int8{0})
	before := *rng
	if err := snap.Restore(t.Context(), state); err == nil || w[0] != 7 || *rng != before {
		t.Fatalf("with a missing tensor: error %v, w %v", err, w)
	}
	delete(state.Tensors, "new")
	check(t, snap.Restore(t.Context(), state))
	if w[0] != 1 || rng.Uint64() != first {
		t.Errorf("w = %v, or the generator did not come back", w)
	}
}

func TestRestoreWaitsForStagingAndStreams(t *testing.T) {
	inBubble(t, func(t *testing.T, dev *device.Device, compute *device.Stream) {
		s, buf := newStager(t, dev, stage.Options{}), upload(t, dev, noise(1, 5000))
		old := snapshot(t, s, oneTensor(buf))
		check(t, old.Wait(t.Context()))
		check(t, dev.Upload(buf, noise(2, 5000)))

		reader := newStream(t, dev)
		releaseCompute := holdStream(t, compute)
		current := snapshot(t, s, oneTensor(buf, compute))
		restored := pending(t, "Restore during staging", func() error { return old.Restore(t.Context(), oneTensor(buf, reader)) })
		releaseCompute()
		check(t, <-restored)
		holds(t, current, "w", noise(2, 5000))

		releaseReader := holdStream(t, reader)
		ctx, cancel := context.WithCancel(t.Context())
		restored = pending(t, "Restore behind a stream", func() error { return current.Restore(ctx, oneTensor(buf, reader)) })
		cancel()
		is(t, <-restored, context.Canceled)
		releaseReader()
		sameBytes(t, "w", noise(1, 5000), buf.Bytes())
	})
}

func TestCancellationWaitsForQueuedCopies(t *testing.T) {
	inBubble(t, func(t *testing.T, dev *device.Device, compute *device.Stream) {
		s, buf := newStager(t, dev, stage.Options{}), upload(t, dev, noise(1, 5000))
		release := holdStream(t, compute)
		ctx, cancel := context.WithCancel(t.Context())
		transfer, err := s.Stream(ctx, oneTensor(buf, compute), &tape{})
		check(t, err)
		synctest.Wait()
		cancel()
		is(t, transfer.Staged(ctx), context.Canceled) // this ends only the wait
		staged := pending(t, "Staged", func() error { return transfer.Staged(t.Context()) })
		release()
		is(t, <-staged, context.Canceled)
		is(t, transfer.Fence(t.Context(), compute), context.Canceled)
	})
}

func TestNothingIsHeldAfterAFailure(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		s := newStager(t, dev, stage.Options{Budget: 8192})
		for _, cancelled := range []bool{false, true} {
			buf, host := upload(t, dev, noise(1, 50_000)), noise(2, 50_000)
			state := oneTensor(buf)
			state.Tensors["x"] = tensor.Of(host, len(host))
			ctx, cancel := context.WithCancel(t.Context())
			sink, started, _ := heldTape(t)
			want := context.Canceled
			if !cancelled {
				sink, want = failingTape(), errSink
			}
			transfer, err := s.Stream(ctx, state, sink)
			check(t, err)
			if cancelled {
				<-started
				cancel()
			}
			is(t, transfer.Staged(t.Context()), want)
			clear(host) // the race detector sees a late copy
			check(t, buf.Free())
			if held := dev.MemoryStats().Allocated.Current; held != 0 {
				t.Errorf("%d bytes are still held", held)
			}
			is(t, transfer.Wait(t.Context()), want)
			cancel()
		}
		// Both slots came back.
		holds(t, snapshot(t, s, oneTensor(upload(t, dev, noise(3, 50_000)))), "w", noise(3, 50_000))
	})
}

func TestAFailedReadLeavesItsChunkOut(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		s, buf := newStager(t, dev, stage.Options{Budget: 8192}), upload(t, dev, noise(1, 5*4096))
		source := &tape{before: func(_ context.Context, c stage.Chunk) error {
			if c.Offset == 2*4096 {
				return errSink
			}
			return nil
		}}
		is(t, s.Restore(t.Context(), oneTensor(buf), source), errSink)
		sameBytes(t, "the chunk", noise(1, 5*4096)[2*4096:3*4096], download(t, buf)[2*4096:3*4096])
	})
}

func TestFreeDuringStagingIsDeferred(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		s, buf := newStager(t, dev, stage.Options{Budget: 8192}), upload(t, dev, noise(1, 50_000))
		kept, _, release := heldTape(t)
		transfer, err := s.Stream(t.Context(), oneTensor(buf), kept)
		check(t, err)
		check(t, buf.Free())
		upload(t, dev, noise(2, 50_000)) // would take its place
		release()
		check(t, transfer.Wait(t.Context()))
		sameBytes(t, "w", noise(1, 50_000), kept.bytes("w"))
	})
}

func TestABackgroundErrorIsToldOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, dev *device.Device, _ *device.Stream) {
		s, state := newStager(t, dev, stage.Options{}), oneTensor(upload(t, dev, noise(1, 5000)))
		failOne := func(opts ...stage.Option) *stage.Transfer {
			transfer, err := s.Stream(t.Context(), state, failingTape(), opts...)
			check(t, err)
			synctest.Wait()
			return transfer
		}

		failOne()
		if _, err := s.Snapshot(t.Context(), oneTensor(&device.Buffer{})); err == nil || errors.Is(err, errSink) {
			t.Fatalf("a refused call returned %v", err)
		}
		snap, err := s.Snapshot(t.Context(), state)
		is(t, err, errSink)
		holds(t, snap, "w", noise(1, 5000))
		snap.Release()

		is(t, failOne().Wait(t.Context()), errSink)
		failOne(stage.Detached())
		failOne()
		is(t, s.Close(), errSink)
	})
}

func TestGoroutinesShareAStager(t *testing.T) {
	testdev.Each(t, func(t *testing.T, dev *device.Device) {
		s := newStager(t, dev, stage.Options{Budget: 128 << 10, DeviceBudget: 32 << 10})
		var wg sync.WaitGroup
		var wrong atomic.Int32
		for g := range 4 {
			raw := noise(uint64(g), 9000+40_000*g)
			state := oneTensor(upload(t, dev, raw), newStream(t, dev))
			round := func(i int) error {
				kept := &tape{}
				transfer, err := s.Stream(t.Context(), state, kept, stage.PreferChunkSize(4096<<i))
				if err != nil {
					return err
				}
				snap, err := s.Snapshot(t.Context(), state)
				if err != nil {
					return err
				}
				defer snap.Release()
				got, err := snap.Bytes("w")
				if err = errors.Join(err, transfer.Wait(t.Context())); string(got) != string(raw) || string(kept.bytes("w")) != string(raw) {
					wrong.Add(1)
				}
				return errors.Join(err, s.Restore(t.Context(), state, kept))
			}
			wg.Go(func() {
				for i := range 6 {
					if err := round(i); err != nil {
						t.Error(err)
					}
				}
			})
		}
		if wg.Wait(); wrong.Load() > 0 {
			t.Errorf("%d rounds had wrong bytes", wrong.Load())
		}
	})
}
