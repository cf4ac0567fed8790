// Memory prints its rank, its device and who holds that device's memory. It has
// no vendor or launcher code, and runs unchanged on any device, alone or under a
// launcher:
//
//	go build -tags cuda ./examples/memory
//	./memory -trace trace.json && offstage mem trace.json --plot memory.png
//	mpirun -n 2 ./memory
//	torchrun --nproc-per-node 2 --no-python ./memory
//
// It makes a training loop's allocations, and leaves out its arithmetic.
package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"

	"github.com/offstage-go/offstage/device"
	"github.com/offstage-go/offstage/launch"
	"github.com/offstage-go/offstage/memtrack"
)

func main() {
	tracePath := flag.String("trace", "", "save rank 0's report to this `file`, for \"offstage mem\"")
	flag.Parse()
	if err := run(*tracePath); err != nil {
		slog.Error("failed", "error", err)
		os.Exit(1)
	}
}

func run(tracePath string) (err error) {
	job, err := launch.Detect()
	if err != nil {
		return err
	}
	slog.SetDefault(slog.New(launch.NewHandler(slog.NewTextHandler(os.Stderr, nil), job)))

	dev, err := device.Current()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()

	tracker := memtrack.New(memtrack.Options{}, dev)
	defer tracker.Close()
	net := newModel(dev, tracker)
	for step := range 3 {
		tracker.ResetModules()
		if err := net.step(); err != nil {
			return err
		}
		slog.Info("trained", "step", step, "reserved", dev.MemoryStats().Reserved.Current) // rank 0 only
	}

	// One write, so that the ranks' tables do not interleave.
	report := tracker.Report()
	out := bytes.NewBufferString(fmt.Sprintf("%v on %v\n", job, dev))
	if err := report.WriteDevices(out, memtrack.MiB); err != nil {
		return err
	}
	if _, err := out.WriteTo(os.Stdout); err != nil || tracePath == "" || job.Rank != 0 {
		return err
	}
	file, err := os.Create(tracePath)
	if err != nil {
		return err
	}
	return errors.Join(report.Save(file), file.Close())
}
