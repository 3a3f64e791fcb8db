package gossip

import (
	"fmt"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

const (
	conflictLifetime = 15 * time.Second
	warnInterval     = 30 * time.Second
)

// conflictLog holds the last reason why this peer and another refused each other.
type conflictLog struct {
	mu       sync.Mutex
	last     error
	at       time.Time
	warnedAt time.Time
}

// record stores a conflict, and reports whether enough time has passed to warn of it.
func (c *conflictLog) record(conflict error) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last = conflict
	c.at = time.Now()
	if time.Since(c.warnedAt) < warnInterval {
		return false
	}
	c.warnedAt = c.at
	return true
}

// Conflict returns a recent reason why this peer and another refused each other: different secrets, or the same name.
func (n *Node) Conflict() error {
	n.conflicts.mu.Lock()
	defer n.conflicts.mu.Unlock()
	if time.Since(n.conflicts.at) > conflictLifetime {
		return nil
	}
	return n.conflicts.last
}

// ReportOtherSecret records that the peer at an address has a different secret.
func (n *Node) ReportOtherSecret(address string) {
	warn := n.conflicts.record(fmt.Errorf("%s: %w", address, identity.ErrOtherSecret))
	if warn {
		n.cfg.Log.Warn("cannot talk to a peer with a different mesh secret; give every peer the same --secret-file", "address", address)
	}
}
