package bench

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"
)

//go:embed peer.py
var peerScript []byte

// A peer is a Python process that runs PyTorch's rows when asked, and otherwise
// sleeps. It changes, times and checks its own copy of the state.
type peer struct {
	python   string
	versions string
	stager   string // the settings that it found fastest

	cmd      *exec.Cmd
	requests io.WriteCloser
	replies  *json.Decoder
	stderr   bytes.Buffer
	ended    bool
}

type peerReply struct {
	Versions string
	Seconds  float64
	Stager   string
}

func (r *rig) startPeer(ctx context.Context, python string) error {
	dir := filepath.Join(r.dir, "peer")
	script := filepath.Join(dir, "peer.py")
	if err := errors.Join(os.Mkdir(dir, 0o777), os.WriteFile(script, peerScript, 0o666)); err != nil {
		return err
	}
	p := &peer{python: python, cmd: exec.CommandContext(ctx, python, script)}
	p.cmd.Stderr = &p.stderr
	p.cmd.WaitDelay = time.Second // for a child of its own that keeps stderr open
	var err error
	if p.requests, err = p.cmd.StdinPipe(); err != nil {
		return err
	}
	replies, err := p.cmd.StdoutPipe()
	if err != nil {
		return err
	}
	p.replies = json.NewDecoder(replies)
	if err := p.cmd.Start(); err != nil {
		return fmt.Errorf("the peer must be a Python interpreter that has PyTorch: %w", err)
	}
	r.peer = p
	r.undo = append(r.undo, func() error {
		p.end()
		return nil
	})

	sizes := make([]int, len(r.workload.Tensors))
	for i := range sizes {
		sizes[i] = r.size(i)
	}
	reply, err := p.ask(ctx, map[string]any{"device": r.dev.String(), "dir": dir, "tensors": r.workload.Tensors, "sizes": sizes})
	if err != nil {
		return fmt.Errorf("%w\nthe peer must be a Python interpreter that has PyTorch 2.10 or later, NumPy and safetensors", err)
	}
	p.versions = reply.Versions
	return nil
}

// end kills the process, which holds nothing worth a slow exit.
func (p *peer) end() {
	if !p.ended {
		p.ended = true
		_ = p.cmd.Process.Kill() // it may have ended by itself
		_ = p.cmd.Wait()         // ProcessState says how
	}
}

func (p *peer) ask(ctx context.Context, request any) (reply peerReply, err error) {
	if err = json.NewEncoder(p.requests).Encode(request); err == nil {
		err = p.replies.Decode(&reply)
	}
	if err == nil {
		return reply, nil
	}
	// Give a process that is failing the time to say why.
	defer time.AfterFunc(5*time.Second, func() { _ = p.cmd.Process.Kill() }).Stop()
	_, _ = p.requests.Close(), p.cmd.Wait()
	p.ended = true
	if ctx.Err() != nil {
		return reply, ctx.Err()
	}
	lines := strings.Split(strings.TrimSpace(p.stderr.String()), "\n")
	last := strings.Join(lines[max(0, len(lines)-8):], "\n\t")
	return reply, errors.New(strings.TrimSpace(fmt.Sprintf("the peer %s gave no answer (%v)\n\t%s", p.python, p.cmd.ProcessState, last)))
}

type peerSettings map[string]any

func (r *rig) peerTrial(way string, settings peerSettings) *trial {
	t := &trial{way: way, check: func(context.Context, version) error { return nil }} // the peer answers only after its own check
	t.act = func(ctx context.Context, c *clock) error {
		reply, err := r.peer.ask(ctx, map[string]any{"row": t.rows[0], "settings": settings})
		c.laps, r.peer.stager = append(c.laps, reply.Seconds), reply.Stager
		return err
	}
	return t
}

func peerTrials(_ context.Context, r *rig) ([]*trial, error) {
	return []*trial{r.peerTrial("", nil)}, nil
}

func peerStagerTrials(_ context.Context, r *rig) ([]*trial, error) {
	return []*trial{
		r.peerTrial("staging in the caller", peerSettings{"background": false}),
		r.peerTrial("staging in the background", peerSettings{"background": true}),
	}, nil
}

func peerSaveTrials(_ context.Context, r *rig) ([]*trial, error) {
	threads := min(max(runtime.GOMAXPROCS(0), 4), 16)
	return []*trial{
		r.peerTrial("1 thread", peerSettings{"threads": 1}),
		r.peerTrial(fmt.Sprint(threads, " threads"), peerSettings{"threads": threads}),
	}, nil
}
