package device

import "sync"

// A gate keeps a driver's handle alive under the calls that are using it, and
// turns later ones away.
type gate struct {
	mu     sync.Mutex
	closed bool
	inside sync.WaitGroup
	once   sync.Once
}

// enter reports whether the gate is open. If so, the caller must leave.
func (g *gate) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.inside.Add(1)
	}
	return !g.closed
}

func (g *gate) leave() { g.inside.Done() }

// close waits for those inside and then calls last, the first time only. A
// second call returns when the first has.
func (g *gate) close(last func() error) (err error) {
	g.mu.Lock()
	g.closed = true
	g.mu.Unlock()
	g.once.Do(func() {
		g.inside.Wait()
		err = last()
	})
	return err
}
