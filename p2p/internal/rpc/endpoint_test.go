package rpc

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/multiformats/go-multistream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const timeout = 400 * time.Millisecond

type testPeer struct {
	endpoint *Endpoint
	host     *memnet.Host
	// unfinished gets the peers for which OnHandshakeFailed was called.
	unfinished chan peer.ID
}

// newTestPeer returns a peer that has not started. Its method "wait" responds after the duration in the request.
func newTestPeer(t testing.TB, network *memnet.Network, limit limits) *testPeer {
	public, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	ring, err := secret.Parse([]byte(strings.Repeat("x", 32)))
	require.NoError(t, err)
	own, err := identity.New(key, ring)
	require.NoError(t, err)
	p := &testPeer{host: network.AddHost(fmt.Sprintf("%x", public[:8]), memnet.Link{}), unfinished: make(chan peer.ID, 1)}
	p.endpoint, err = listen(Config{
		Network: p.host, Bind: netip.AddrPortFrom(p.host.Addr(), 7441), Advertise: p.host.Addr(), Identity: own,
		OnOtherSecret:     func(string) {},
		OnHandshakeFailed: func(id peer.ID) { p.unfinished <- id },
	}, limit)
	require.NoError(t, err)
	p.endpoint.Handle("wait", func(ctx context.Context, _ peer.ID, request []byte) ([]byte, error) {
		var duration time.Duration
		err := cbor.Unmarshal(request, &duration)
		loop.Sleep(ctx, duration)
		return nil, err
	})
	t.Cleanup(p.endpoint.Close)
	return p
}

// startPeers returns a server with changed limits, and callers.
func startPeers(t testing.TB, count int, change func(*limits)) (server *testPeer, callers []*testPeer) {
	network := memnet.New()
	limit := defaultLimits()
	change(&limit)
	server = newTestPeer(t, network, limit)
	server.endpoint.Start()
	for range count {
		p := newTestPeer(t, network, defaultLimits())
		p.endpoint.Start()
		callers = append(callers, p)
	}
	return server, callers
}

func (p *testPeer) call(to *testPeer, takes time.Duration) error {
	request, _ := cbor.Marshal(takes)
	target := to.endpoint.Self()
	target.Self = false
	_, err := p.endpoint.Call(context.Background(), target, "wait", timeout+takes, request)
	return err
}

// occupy starts a long call, and returns a function that waits for its success.
func (p *testPeer) occupy(t *testing.T, to *testPeer) (wait func()) {
	var calling sync.WaitGroup
	calling.Go(func() { assert.NoError(t, p.call(to, 20*time.Second)) })
	time.Sleep(time.Millisecond)
	return calling.Wait
}

func (p *testPeer) connectedTo(other *testPeer) bool { return p.endpoint.Connected(other.endpoint.id) }

func TestAtTheLimitTheLongestIdleConnectionMakesWayAndNoneInUseIsCut(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		server, callers := startPeers(t, 5, func(l *limits) { l.connections = 3 })
		defer callers[0].occupy(t, server)()
		for _, i := range []int{1, 2, 1, 3} {
			require.NoError(t, callers[i].call(server, 0))
			synctest.Wait()
		}
		assert.True(t, server.connectedTo(callers[1]))
		assert.False(t, server.connectedTo(callers[2]))
		require.NoError(t, callers[2].call(server, 0), "it dials again")

		defer callers[2].occupy(t, server)()
		defer server.occupy(t, callers[3])()
		require.ErrorIs(t, callers[4].call(server, 0), ErrBusy)
		require.ErrorIs(t, server.call(callers[4], 0), ErrBusy)
		require.NoError(t, callers[0].call(server, 0))
		synctest.Wait()
		assert.Equal(t, 3, server.host.Stats().Open)
		assert.Empty(t, callers[4].unfinished)
	})
}

func TestEveryLimitOfTheServerIsAnsweredWithBusy(t *testing.T) {
	for name, change := range map[string]func(*limits){
		"calls":       func(l *limits) { l.calls = 1 },
		"streams":     func(l *limits) { l.streams = 1 },
		"connections": func(l *limits) { l.connections = 1 },
	} {
		t.Run(name, func(t *testing.T) {
			memnet.Bubble(t, func(t *testing.T) {
				server, callers := startPeers(t, 2, change)
				wait := callers[0].occupy(t, server)
				start := time.Now()
				require.ErrorIs(t, callers[1].call(server, 0), ErrBusy)
				assert.Zero(t, time.Since(start))
				wait()
				time.Sleep(closeAfter + time.Second)
				require.NoError(t, callers[1].call(server, 0))
			})
		})
	}
}

func TestAHandshakeThatWaitsItsTurnIsBusyAndOutlivesItsCall(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		server, callers := startPeers(t, 2, func(l *limits) {
			l.handshakes = 1
			l.accepted = 1
		})
		require.True(t, server.endpoint.handshakes.tryAcquire())
		require.ErrorIs(t, callers[0].call(server, 0), ErrBusy)
		require.ErrorIs(t, callers[1].call(server, 0), ErrBusy, "there is no room to wait")
		server.endpoint.handshakes.release()
		time.Sleep(time.Second)
		require.NoError(t, callers[0].call(server, 0))
		assert.Equal(t, 1, callers[0].host.Stats().Dialed)
	})
}

func TestAPeerThatRefusesOurProofIsNotTakenForBusy(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		server, callers := startPeers(t, 1, func(*limits) {})
		// The caller accepts the server's secret, so its side of the handshake succeeds.
		ring, err := secret.Parse([]byte(strings.Repeat("y", 32) + "\n" + strings.Repeat("x", 32)))
		require.NoError(t, err)
		require.NoError(t, callers[0].endpoint.cfg.Identity.SetRing(ring))
		for range 20 {
			require.ErrorIs(t, callers[0].call(server, 0), ErrNoResponse)
		}
	})
}

func TestAHandshakeThatNeverEndsIsReported(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		server, callers := startPeers(t, 1, func(l *limits) { l.handshakes = 0 })
		require.ErrorIs(t, callers[0].call(server, 0), ErrBusy)
		assert.Equal(t, server.endpoint.id, <-callers[0].unfinished)
	})
}

func TestACallerThatStopsInItsHandshakeDelaysOthersOnlyForItsTurn(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		server, callers := startPeers(t, 1, func(l *limits) { l.handshakes = 1 })
		stopped, err := callers[0].host.Dial(t.Context(), server.endpoint.Self().Address.String(), nil)
		require.NoError(t, err)
		defer stopped.Close()
		require.NoError(t, multistream.SelectProtoOrFail(SecurityProtocol, stopped))
		synctest.Wait()
		start := time.Now()
		require.NoError(t, callers[0].call(server, 0))
		assert.Equal(t, handshakeTurn, time.Since(start))
	})
}

func TestAFrozenOrUnreachablePeerCostsOneTimeoutAndIsCalledAsSoonAsItIsBack(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		network := memnet.New()
		caller := newTestPeer(t, network, defaultLimits())
		frozen := newTestPeer(t, network, defaultLimits()) // only its kernel accepts
		unreachable := newTestPeer(t, network, defaultLimits())
		unreachable.endpoint.Start()
		for server, restore := range map[*testPeer]func(){frozen: frozen.endpoint.Start, unreachable: network.Isolate(unreachable.host)} {
			start := time.Now()
			require.ErrorIs(t, caller.call(server, 0), ErrNoResponse)
			restore()
			require.NoError(t, caller.call(server, 0))
			assert.Equal(t, timeout, time.Since(start))
		}
	})
}

func TestOnAFarLinkTheHandshakeDoesNotUseUpTheTimeoutOfTheResponse(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		server, callers := startPeers(t, 1, func(*limits) {})
		server.host.SetLink(memnet.Link{Latency: 45 * time.Millisecond})
		start := time.Now()
		require.NoError(t, callers[0].call(server, 0))
		assert.Greater(t, time.Since(start), timeout)
	})
}

func TestIdleConnectionsAreClosedByTheSideThatDialledUnlessItKeepsThem(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		p, others := startPeers(t, 4, func(*limits) {})
		idle, kept, inbound, inUse := others[0], others[1], others[2], others[3]
		require.NoError(t, errors.Join(p.call(idle, 0), p.call(kept, 0), inbound.call(p, 0)))
		defer p.occupy(t, inUse)()
		p.endpoint.CloseIdle(nil)
		assert.True(t, p.connectedTo(idle))
		time.Sleep(idleTimeout)
		p.endpoint.CloseIdle([]peer.ID{kept.endpoint.id})
		assert.False(t, p.connectedTo(idle))
		assert.Equal(t, 3, p.host.Stats().Open)
	})
}

// BenchmarkFirstCall counts both ends.
func BenchmarkFirstCall(b *testing.B) {
	server, callers := startPeers(b, 1, func(*limits) {})
	for b.Loop() {
		require.NoError(b, callers[0].call(server, 0))
		callers[0].endpoint.Disconnect(server.endpoint.id, 0)
	}
	stats := server.host.Stats()
	b.ReportMetric(float64(stats.BytesSent+stats.BytesReceived)/float64(b.N), "wire-B/op")
}

func BenchmarkMemoryOfAConnectionEnd(b *testing.B) {
	const count = 200
	inUse := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // the second empties the pools
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc + stats.StackInuse)
	}
	for b.Loop() {
		server, callers := startPeers(b, count, func(*limits) {})
		before := inUse()
		for _, caller := range callers {
			require.NoError(b, caller.call(server, 0))
		}
		b.ReportMetric((inUse()-before)/count/2, "B/end")
	}
}
