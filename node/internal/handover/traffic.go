package handover

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

const idlePeriod = 100 * time.Millisecond

// traffic tracks the connections that are in use, so that shutdown can wait for them. http.Server.Shutdown
// alone drops a connection that is accepted but not yet read, and clients do not retry such a request.
type traffic struct {
	mu      sync.Mutex
	busy    map[net.Conn]bool
	changes int
}

func (t *traffic) record(conn net.Conn, state http.ConnState) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.busy == nil {
		t.busy = map[net.Conn]bool{}
	}
	t.changes++
	if state == http.StateNew || state == http.StateActive {
		t.busy[conn] = true
	} else {
		delete(t.busy, conn)
	}
}

// awaitIdle returns when no connection has been in use for idlePeriod, or when ctx ends.
func (t *traffic) awaitIdle(ctx context.Context) {
	for seen := -1; ; {
		t.mu.Lock()
		idle := len(t.busy) == 0 && t.changes == seen
		seen = t.changes
		t.mu.Unlock()
		if idle || !loop.Sleep(ctx, idlePeriod) {
			return
		}
	}
}
