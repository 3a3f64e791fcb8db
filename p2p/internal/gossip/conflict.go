package gossip

import (
	"fmt"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

const (
	conflictLifetime = 15 * time.Second
	warnInterval     = 30 * time.Second
)

// conflict is a reason why this peer and another refused each other.
type conflict struct {
	reason error
	at     time.Time
}

func (n *Node) recordConflict(reason error) { n.lastConflict.Store(&conflict{reason, time.Now()}) }

// Conflict returns a recent reason why this peer and another refused each other: different secrets or clusters, or the same name.
func (n *Node) Conflict() error {
	last := n.lastConflict.Load()
	if last == nil || time.Since(last.at) > conflictLifetime {
		return nil
	}
	return last.reason
}

// ReportOtherSecret records that the peer at an address has a different secret.
func (n *Node) ReportOtherSecret(address string) {
	n.recordConflict(fmt.Errorf("%s: %w", address, identity.ErrOtherSecret))
	if n.warnings.Allow() {
		n.cfg.Log.Warn("cannot talk to a peer with a different mesh secret; give every peer the same --secret-file", "address", address)
	}
}
