package download

import (
	"context"
	"sync"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// children are the peers that read from an unfinished download. It admits only those that cannot form a cycle with it.
type children struct {
	mu         sync.Mutex
	ticket     wave.Ticket
	holdsLease bool
	// placed, unless it is nil, is closed by the next call of place.
	placed   chan struct{}
	admitted map[*child]struct{}
}

type child struct {
	ticket     wave.Ticket
	disconnect context.CancelFunc
}

// place records the download's position in its tree, and disconnects the children that may no longer follow it.
func (c *children) place(ticket wave.Ticket, holdsLease bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ticket = ticket
	c.holdsLease = holdsLease
	if c.placed != nil {
		close(c.placed)
		c.placed = nil
	}
	for admitted := range c.admitted {
		if !wave.MayServe(ticket, holdsLease, admitted.ticket) {
			admitted.disconnect()
		}
	}
}

// admit accepts a child. Its request may overtake the advice that made us its parent, so admit waits for that until ctx ends.
func (c *children) admit(ctx context.Context, candidate *child) bool {
	for {
		placed := c.tryAdmit(candidate)
		if placed == nil {
			return true
		}
		select {
		case <-placed:
		case <-ctx.Done():
			return false
		}
	}
}

// tryAdmit returns nil if it has accepted the child, and otherwise a channel that is closed when to try again.
func (c *children) tryAdmit(candidate *child) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !wave.MayServe(c.ticket, c.holdsLease, candidate.ticket) {
		if c.placed == nil {
			c.placed = make(chan struct{})
		}
		return c.placed
	}
	if c.admitted == nil {
		c.admitted = map[*child]struct{}{}
	}
	c.admitted[candidate] = struct{}{}
	return nil
}

func (c *children) remove(admitted *child) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.admitted, admitted)
}
