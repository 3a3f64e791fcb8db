package mesh

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

const (
	connectInterval = 5 * time.Second
	recheckInterval = 500 * time.Millisecond
	pingsAtOnce     = 32
)

var ping = Method[struct{}, struct{}]{Name: "ping", Patience: 2 * time.Second}

// maintainConnections connects to the neighbours, and closes the connections that are idle or lead to a peer that has stopped.
func (m *Mesh) maintainConnections(ctx context.Context) {
	var previous *View
	var connectedAt time.Time
	var connectedTo []string
	loop.Every(ctx, connectInterval, func() <-chan struct{} {
		view := m.View()
		restarted := m.disconnectStopped(previous, view)
		previous = view
		neighbours := m.Neighbours()
		if !restarted && slices.Equal(neighbours, connectedTo) && time.Since(connectedAt) < connectInterval/2 {
			return view.Outdated
		}
		connectedTo = neighbours
		connectedAt = time.Now()
		var keep []peer.ID
		var unconnected []string
		for _, name := range neighbours {
			id := view.Member(name).id
			keep = append(keep, id)
			if !m.calls.Connected(id) {
				unconnected = append(unconnected, name)
			}
		}
		m.calls.CloseIdle(keep)
		m.pingAll(ctx, unconnected)
		return view.Outdated
	})
}

// disconnectStopped closes the connections to the peers that have gone or restarted between two views, and reports
// whether any has restarted. A connection to a peer that lost power would otherwise look open for minutes.
func (m *Mesh) disconnectStopped(older, view *View) (restarted bool) {
	for before, after := range view.ChangesSince(older) {
		if before.Live() && !after.Live() {
			m.calls.Disconnect(before.id, 0)
		} else if before.Live() && after.Boot != before.Boot {
			m.calls.Disconnect(before.id, time.Second) // a newer connection probably belongs to the new process
			restarted = true
		}
	}
	return restarted
}

// recheckSuspects pings the suspect members, so that each stops being suspect as soon as it responds again.
func (m *Mesh) recheckSuspects(ctx context.Context) {
	loop.Every(ctx, recheckInterval, func() <-chan struct{} {
		view := m.View()
		names := slices.Clone(view.Suspects)
		if len(names) == 0 {
			return view.Outdated
		}
		rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
		m.pingAll(ctx, names[:min(len(names), pingsAtOnce)])
		return nil
	})
}

// Ping makes a call that does nothing.
func (m *Mesh) Ping(ctx context.Context, name string) error {
	_, err := Call(ctx, m, name, ping, struct{}{})
	return err
}

// pingAll pings the named members and waits for the results, which Call records in the member list.
func (m *Mesh) pingAll(ctx context.Context, names []string) {
	var pings sync.WaitGroup
	for _, name := range names {
		pings.Go(func() { _ = m.Ping(ctx, name) })
	}
	pings.Wait()
}
