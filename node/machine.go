package node

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// membershipDelay gathers the deaths of a whole node pool into one look at the member list.
	membershipDelay = 250 * time.Millisecond
	// maxCalledPeers is the largest mesh in which a retirement is told to each peer in a call, which is surer than gossip.
	maxCalledPeers = 32
)

// SetMachine says whether the peer's machine is durable, and why it is about to go, if it is.
// The peer drains for as long as there is such a reason.
func (p *Peer) SetMachine(durable bool, leaving string) {
	p.components.availability.SetMachine(durable, leaving)
}

// process is one run of a peer, from its start to its end.
type process struct {
	name string
	boot int64
}

// retireRemovedPeers lets repair start at once for a vanished peer whose machine has been removed.
// Only one peer checks on each vanished one, so the orchestrator is asked once however large the mesh is.
func (p *Peer) retireRemovedPeers(ctx context.Context) {
	if p.cfg.AwaitRemoval == nil {
		return
	}
	var checking sync.WaitGroup
	defer checking.Wait()
	checks := map[process]context.CancelFunc{}
	for epoch := uint64(0); ; {
		view := p.mesh.View()
		if view.Epoch != epoch {
			epoch = view.Epoch
			for vanished, cancel := range checks {
				if m := view.Member(vanished.name); m.Boot != vanished.boot || m.Live() {
					cancel()
					delete(checks, vanished)
				}
			}
			for _, m := range view.Members {
				if vanished := (process{m.Name, m.Boot}); checks[vanished] == nil && p.isResponsibleFor(view, m) {
					untilRepair, cancel := context.WithDeadline(ctx, m.Since.Add(p.cfg.RepairDelay))
					checks[vanished] = cancel
					checking.Go(func() { p.retireIfRemoved(ctx, untilRepair, m) })
				}
			}
		}
		select {
		case <-view.Outdated:
			time.Sleep(membershipDelay)
		case <-ctx.Done():
			return
		}
	}
}

// isResponsibleFor reports whether repair is waiting for a member to return, and this peer is the one to check on it.
func (p *Peer) isResponsibleFor(view *mesh.View, m mesh.Member) bool {
	awaited := !m.Live() && !m.Draining && time.Since(m.Since) < p.cfg.RepairDelay
	if !awaited {
		return false
	}
	// This is rank.First, but most peers can stop after a few names, which matters when a whole zone has vanished.
	key := rank.KeyOf(m.Name)
	own := key.Score(p.cfg.Name)
	return !slices.ContainsFunc(view.Live, func(name string) bool { return key.Score(name) > own })
}

func (p *Peer) retireIfRemoved(ctx, untilRepair context.Context, m mesh.Member) {
	if !p.cfg.AwaitRemoval(untilRepair, m.Name) {
		return
	}
	p.cfg.Log.Info("a vanished peer's node is going or gone; repairing without the delay", "peer", m.Name)
	// A peer that the news misses only waits for the repair delay as usual.
	if view := p.mesh.View(); len(view.Live) > maxCalledPeers && view.Shared.Has(capability.GossipedRetirement) {
		p.mesh.GossipRetirement(m)
		return
	}
	if p.mesh.Retire(ctx, m) != nil {
		_ = p.mesh.Retire(ctx, m)
	}
}
