package handover

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"
)

// gate is a listener that can stop accepting without closing its socket. New connections
// then queue in the kernel for whichever process accepts next. It starts paused.
type gate struct {
	*net.TCPListener
	// key is the Key of its Port, by which the other process recognises it.
	key string

	mu      sync.Mutex
	changed *sync.Cond
	open    bool
	closed  bool
}

func newGate(key string, listener *net.TCPListener) *gate {
	g := &gate{TCPListener: listener, key: key}
	g.changed = sync.NewCond(&g.mu)
	return g
}

func (g *gate) Accept() (net.Conn, error) {
	for {
		g.mu.Lock()
		for !g.open && !g.closed {
			g.changed.Wait()
		}
		g.mu.Unlock()
		if conn, err := g.TCPListener.Accept(); !errors.Is(err, os.ErrDeadlineExceeded) {
			return conn, err
		}
	}
}

func (g *gate) set(open bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	var deadline time.Time
	if !open {
		deadline = time.Unix(1, 0) // a deadline in the past interrupts a blocked Accept
	}
	_ = g.SetDeadline(deadline) // fails only on a closed listener
	g.open = open
	g.changed.Broadcast()
}

func (g *gate) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	g.changed.Broadcast()
	return g.TCPListener.Close()
}
