package mesh_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/meshtest"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

type order struct {
	Takes time.Duration
	Size  int
}

var small = mesh.Method[order, string]{Name: "small", Patience: 400 * time.Millisecond, Datagrams: true}

// datagramMesh is just large enough for calls to go in datagrams.
type datagramMesh struct {
	*meshtest.Cluster
	caller *meshtest.Peer
	// strangers are the peers that the caller has no connection to. Each check takes its own.
	strangers []*meshtest.Peer
	served    atomic.Int64
}

func (m *datagramMesh) takeStranger() *meshtest.Peer {
	taken := m.strangers[0]
	m.strangers = m.strangers[1:]
	return taken
}

// outcome is what one call came to.
type outcome struct {
	took           time.Duration
	served, dialed int
	err            error
}

func (m *datagramMesh) call(t *testing.T, to *meshtest.Peer, o order) outcome {
	start := time.Now()
	served := m.served.Load()
	accepted := to.Host.Stats(meshtest.CallPort).Accepted
	reply, err := mesh.Call(t.Context(), m.caller.Mesh, to.Name(), small, o)
	if err == nil {
		assert.Equal(t, m.caller.Name()+strings.Repeat(".", o.Size), reply)
	}
	return outcome{time.Since(start), int(m.served.Load() - served), to.Host.Stats(meshtest.CallPort).Accepted - accepted, err}
}

func TestSmallCallsInALargerMesh(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		m := &datagramMesh{Cluster: c}
		for i := range 34 {
			c.Add(fmt.Sprint("n", i), func(peer *mesh.Mesh) {
				mesh.Handle(peer, small, func(ctx context.Context, from mesh.Member, o order) (string, error) {
					m.served.Add(1)
					loop.Sleep(ctx, o.Takes)
					return from.Name + strings.Repeat(".", o.Size), nil
				})
			})
		}
		c.AwaitMesh(time.Minute, c.Peers...)
		time.Sleep(30 * time.Second) // the connections of the smaller mesh are closed
		m.caller = c.Peers[0]
		m.strangers = slices.DeleteFunc(slices.Clone(c.Peers[1:]), func(p *meshtest.Peer) bool {
			return slices.Contains(m.caller.Neighbours(), p.Name())
		})
		checkOneRoundTrip(t, m)
		checkALargeResponseTakesAConnection(t, m)
		checkAQueueIsWaitedForAndAHangIsNot(t, m)
		checkLostResponsesDoNotRepeatTheWork(t, m)
		checkBlockedDatagramsDelayFewCalls(t, m)
		checkALostPeerBecomesSuspect(t, m)
	})
}

func checkOneRoundTrip(t *testing.T, m *datagramMesh) {
	assert.Equal(t, outcome{took: time.Millisecond, served: 1}, m.call(t, m.takeStranger(), order{Size: 5000}))
}

func checkALargeResponseTakesAConnection(t *testing.T, m *datagramMesh) {
	got := m.call(t, m.takeStranger(), order{Size: 50_000})
	require.NoError(t, got.err)
	assert.Equal(t, 1, got.dialed)
	assert.Less(t, got.took, 20*time.Millisecond)
}

func checkAQueueIsWaitedForAndAHangIsNot(t *testing.T, m *datagramMesh) {
	to := m.takeStranger()
	hung := m.call(t, to, order{Takes: time.Hour})
	require.Error(t, hung.err)
	assert.Equal(t, 5*small.Patience, hung.took)
	assert.Equal(t, mesh.Suspect, m.caller.View().Member(to.Name()).State)

	slow := m.call(t, m.takeStranger(), order{Takes: 3 * small.Patience})
	assert.Equal(t, outcome{took: 3*small.Patience + time.Millisecond, served: 1}, slow)
	time.Sleep(20 * time.Second) // a slow call extends the timeouts of the next
}

func checkLostResponsesDoNotRepeatTheWork(t *testing.T, m *datagramMesh) {
	to := m.takeStranger()
	heal := m.Network.Block(memnet.Rule{From: meshtest.Hosts(to), To: meshtest.Hosts(m.caller), Protocol: "udp"})
	defer heal()
	got := m.call(t, to, order{Takes: 200 * time.Millisecond})
	require.NoError(t, got.err)
	assert.Equal(t, 1, got.served)
	assert.Equal(t, 1, got.dialed)
}

func checkBlockedDatagramsDelayFewCalls(t *testing.T, m *datagramMesh) {
	heal := m.Network.Block(memnet.Rule{From: meshtest.Hosts(m.caller), Protocol: "udp"})
	delayed := 0
	for range 6 {
		got := m.call(t, m.takeStranger(), order{})
		require.NoError(t, got.err)
		assert.Less(t, got.took, 150*time.Millisecond)
		if got.took > 20*time.Millisecond {
			delayed++
		}
	}
	assert.LessOrEqual(t, delayed, 3)
	heal()
	time.Sleep(time.Minute)
	assert.Zero(t, m.call(t, m.takeStranger(), order{}).dialed, "datagrams are tried again")
}

func checkALostPeerBecomesSuspect(t *testing.T, m *datagramMesh) {
	to := m.takeStranger()
	m.Network.Isolate(to.Host)
	got := m.call(t, to, order{})
	require.Error(t, got.err)
	assert.Less(t, got.took, small.Patience+150*time.Millisecond)
	assert.Equal(t, mesh.Suspect, m.caller.View().Member(to.Name()).State)
}
