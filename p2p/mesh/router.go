package mesh

import (
	"context"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/dht"
)

func (m *Mesh) newRouter() *dht.DHT {
	return dht.New(dht.Config{
		Endpoint: m.calls, Members: m.routingMembers, Held: m.cfg.Held, OnRequest: m.served.add,
		Epoch:      func() uint64 { return m.View().Epoch },
		Responsive: func(id peer.ID) bool { return m.View().memberByID(id).Responsive() },
	})
}

func (m *Mesh) routingMembers() []dht.Member {
	view := m.View()
	members := make([]dht.Member, 0, len(view.Live))
	for i := range view.Members {
		if member := &view.Members[i]; member.Live() {
			members = append(members, dht.Member{Target: m.targetOf(member), Boot: member.Boot})
		}
	}
	return members
}

// Announce tells the DHT, in the background, that this peer has key.
func (m *Mesh) Announce(key string) { m.router.Announce(key) }

// Find calls found for each live peer that has announced key, until found returns false, the lookup ends or
// ctx ends. The results may be stale. A lookup that meets a hung peer takes seconds, so give it a deadline.
func (m *Mesh) Find(ctx context.Context, key string, found func(Member) (more bool)) {
	m.router.Find(ctx, key, func(id peer.ID) bool {
		member := m.View().memberByID(id)
		return !member.Live() || found(member)
	})
}
