package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

// A side says whose work a row is.
type side int

const (
	theLimit side = iota
	plain
	ours
	theirs
)

// A job is a piece of work that gives one row, or two.
type job struct {
	rows   []string
	side   side
	trials func(context.Context, *rig) ([]*trial, error)

	// What it takes, for the estimate of memory: shared things, and further
	// copies of the workload on the host and on the device.
	needs        need
	host, device int

	storage bool // it needs a folder
	overlap bool // by default it runs only with Options.Overlap
	gpu     bool // by default it runs only on a GPU
	extra   bool // by default it is left out where memory is short
}

var jobs = []job{
	{rows: []string{"limit"}, side: theLimit, trials: limitTrials, needs: needFlat | needPinned},
	{rows: []string{"sync"}, side: plain, trials: syncTrials, needs: needTensors | needPageable},
	{rows: []string{"sync-fresh"}, side: plain, trials: syncFreshTrials, needs: needTensors, host: 1, extra: true},
	{rows: []string{"sync-pinned"}, side: plain, trials: syncPinnedTrials, needs: needTensors | needPinned},
	{rows: []string{"double-buffered"}, side: ours, trials: doubleBufferedTrials, needs: needTensors | needPageable},
	{rows: []string{"snapshot"}, side: ours, trials: snapshotTrials, needs: needTensors, host: 1},
	{rows: []string{"torch-stage"}, side: theirs, trials: peerStagerTrials, needs: needPeer, storage: true},
	{rows: []string{"snapshot-unmerged"}, side: ours, trials: unmergedTrials, host: 1, device: 1, gpu: true, extra: true},
	{rows: []string{"device-stall"}, side: ours, trials: deviceStallTrials, needs: needTensors | needPageable, device: 1, extra: true},
	{rows: []string{"torch-async-stall"}, side: theirs, trials: peerStagerTrials, needs: needPeer, storage: true},
	{rows: []string{"write-limit"}, side: theLimit, trials: writeLimitTrials, needs: needTensors | needPageable, storage: true},
	{rows: []string{"save-sync"}, side: plain, trials: saveSyncTrials, needs: needTensors | needPageable, storage: true},
	{rows: []string{"save-stall", "save"}, side: ours, trials: saveTrials, needs: needTensors | needSaver, storage: true},
	{rows: []string{"torch-save"}, side: theirs, trials: peerSaveTrials, needs: needPeer, storage: true},
	{rows: []string{"safetensors-save"}, side: theirs, trials: peerTrials, needs: needPeer, storage: true},
	{rows: []string{"restore"}, side: ours, trials: restoreTrials, needs: needTensors | needSaver, storage: true},
	{rows: []string{"torch-load"}, side: theirs, trials: peerTrials, needs: needPeer, storage: true},
	{rows: []string{"step"}, side: theLimit, trials: stepTrials(nil), needs: needTraining, storage: true, overlap: true},
	{rows: []string{"step-sync"}, side: plain, trials: stepTrials(saveAndWait), needs: needTraining, storage: true, overlap: true},
	{rows: []string{"step-save"}, side: ours, trials: stepTrials(saveOnly), needs: needTraining, storage: true, overlap: true},
	{rows: []string{"step-start"}, side: ours, trials: stepTrials(startOnly), needs: needTraining, storage: true, overlap: true},
}

// A group is rows that answer one question. A row is compared with the group's
// bases, and with those that comparisons adds.
type group struct {
	title string
	rows  []string
	bases []string
}

var groups = []group{
	{"Copy to the host", []string{"limit", "sync", "sync-fresh", "sync-pinned", "double-buffered", "snapshot", "snapshot-unmerged", "torch-stage"}, []string{"limit", "sync"}},
	{"Training stalls for", []string{"save-stall", "device-stall", "torch-async-stall"}, []string{"limit", "sync"}},
	{"Save, until durable", []string{"write-limit", "save-sync", "save", "torch-save", "safetensors-save"}, []string{"write-limit", "save-sync"}},
	{"Restore", []string{"restore", "torch-load"}, []string{"limit", "sync"}},
	{"Mean training step", []string{"step", "step-sync", "step-save", "step-start"}, []string{"step", "step-sync"}},
}

var comparisons = map[string][]string{
	"snapshot":          {"torch-stage"},
	"snapshot-unmerged": {"torch-stage"},
	"save-stall":        {"snapshot", "torch-async-stall"},
	"device-stall":      {"torch-async-stall"},
	"save":              {"torch-save", "safetensors-save"},
	"restore":           {"torch-load"},
}

func jobOf(row string) (job, bool) {
	i := slices.IndexFunc(jobs, func(j job) bool { return slices.Contains(j.rows, row) })
	if i < 0 {
		return job{}, false
	}
	return jobs[i], true
}

// ErrOptions matches the error for [Options] that no run could satisfy.
var ErrOptions = errors.New("bad options")

// choose returns the jobs that the options ask for.
func choose(opts Options, cpu bool) ([]job, error) {
	if opts.Runs < 0 {
		return nil, fmt.Errorf("%w: cannot make %d runs", ErrOptions, opts.Runs)
	}
	for _, row := range opts.Rows {
		j, ok := jobOf(row)
		if !ok {
			var names []string
			for _, g := range groups {
				names = append(names, g.rows...)
			}
			return nil, fmt.Errorf("%w: there is no row %q; choose from %s", ErrOptions, row, strings.Join(names, ", "))
		}
		if j.side == theirs && opts.Peer == "" {
			return nil, fmt.Errorf("%w: row %q needs a peer: name a Python that has PyTorch", ErrOptions, row)
		}
	}
	return slices.DeleteFunc(slices.Clone(jobs), func(j job) bool {
		switch {
		case len(opts.Rows) > 0:
			return !slices.ContainsFunc(j.rows, func(row string) bool { return slices.Contains(opts.Rows, row) })
		case j.side == theirs:
			return opts.Peer == ""
		case j.overlap:
			return !opts.Overlap
		case j.storage:
			return opts.Dir == "" && opts.Peer == ""
		}
		return j.gpu && cpu
	}), nil
}

func needsOf(chosen []job, cpu bool) (needs need) {
	for _, j := range chosen {
		needs |= j.needs
	}
	if cpu && needs&needPageable != 0 {
		needs = needs&^needPageable | needPinned // all its memory is of one kind
	}
	return needs
}

// room is the memory that is free. On the CPU, the device's is the host's.
type room struct {
	host, device int64
	cpu          bool
}

// holds says why the jobs' copies of a workload of this size do not fit.
func (free room) holds(chosen []job, size int64) error {
	needs := needsOf(chosen, free.cpu)
	count := func(these ...need) (n int) {
		for _, one := range these {
			if needs&one != 0 {
				n++
			}
		}
		return n
	}
	host := count(needPinned, needPageable, needSaver, needPeer)
	device := count(needTensors, needFlat, needActivations, needPeer)
	for _, j := range chosen {
		host, device = host+j.host, device+j.device
	}
	if free.cpu {
		host, device = host+device, 0
	}
	short := func(kind string, copies int, have int64) error {
		if want := int64(copies) * size; want > have-have/10 {
			return fmt.Errorf("these rows hold %d copies of the workload in %s memory, %s in all, and %s is free: choose fewer rows or a smaller workload",
				copies, kind, humanize.Bytes(uint64(want)), humanize.Bytes(uint64(have)))
		}
		return nil
	}
	return errors.Join(short("host", host, free.host), short("device", device, free.device))
}

// fit leaves out the extra jobs, last first, until the rest fit.
func (free room) fit(chosen []job, size int64) (kept []job, leftOut []string) {
	kept = slices.Clone(chosen)
	for i, j := range slices.Backward(chosen) {
		if j.extra && free.holds(kept, size) != nil {
			kept, leftOut = slices.Delete(kept, i, i+1), append(leftOut, j.rows...)
		}
	}
	return kept, leftOut
}
