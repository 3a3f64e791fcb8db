package mesh

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// neighbours is how many peers are connected to ahead of need, for the DHT and the first calls.
	neighbours      = 32
	connectInterval = 10 * time.Second
	recheckInterval = 500 * time.Millisecond
)

var ping = Method[struct{}, struct{}]{Name: "ping", Patience: 2 * time.Second}

// maintainConnections keeps the connections for calls, and the DHT's routing table, in step with the member list.
func (m *Mesh) maintainConnections(ctx context.Context) {
	previous := &View{}
	var connectedEpoch uint64
	var connectedAt time.Time
	loop.Every(ctx, connectInterval, func() <-chan struct{} {
		view := m.View()
		m.disconnectStopped(previous, view)
		previous = view
		if view.Epoch != connectedEpoch || time.Since(connectedAt) >= connectInterval {
			connectedEpoch = view.Epoch
			connectedAt = time.Now()
			unconnected := func(member Member) bool { return !m.calls.Connected(member.id) }
			m.pingAll(ctx, view, rank.First(m.cfg.Name, view.Live, neighbours), unconnected)
		}
		m.calls.CloseIdleStreams()
		m.router.SyncMembers()
		return view.Outdated
	})
}

// disconnectStopped closes the connections to the peers that have gone or restarted between two views.
// A connection to a peer that lost power would otherwise look open for minutes.
func (m *Mesh) disconnectStopped(before, after *View) {
	for _, name := range before.Live {
		was := before.Member(name)
		if now := after.Member(name); !now.Live() {
			m.calls.Disconnect(was.id, 0)
		} else if now.Boot != was.Boot {
			m.calls.Disconnect(was.id, time.Second) // a newer connection probably belongs to the new process
		}
	}
}

// recheckSuspects pings the suspect members, so that each stops being suspect as soon as it responds again.
func (m *Mesh) recheckSuspects(ctx context.Context) {
	loop.Every(ctx, recheckInterval, func() <-chan struct{} {
		view := m.View()
		names := slices.Clone(view.Live)
		rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
		pinged := m.pingAll(ctx, view, names, func(member Member) bool { return member.State == Suspect })
		if pinged > 0 {
			return nil
		}
		return view.Outdated
	})
}

// pingAll pings a bounded number of the named members that are wanted, waits for the results, and returns how many it pinged.
func (m *Mesh) pingAll(ctx context.Context, view *View, names []string, wanted func(Member) bool) int {
	var pings sync.WaitGroup
	count := 0
	for _, name := range names {
		if name != m.cfg.Name && count < neighbours && wanted(view.Member(name)) {
			count++
			pings.Go(func() { _, _ = Call(ctx, m, name, ping, struct{}{}) }) // Call records the result in the member list
		}
	}
	pings.Wait()
	return count
}
