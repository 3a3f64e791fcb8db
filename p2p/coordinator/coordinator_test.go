package coordinator

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/meshtest"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	timeout   = 400 * time.Millisecond
	layerSize = 100 << 20
)

var layer = Key{Scope: "docker.io", Digest: "sha256:ab"}

type peer struct {
	*meshtest.Peer
	coordinator *Coordinator
}

// ranked returns names in the order in which they coordinate layer.
func ranked() []string { return rank.Order(layer.Digest, []string{"a", "b", "c", "d"}) }

// add starts peers with coordinators, and waits until all are connected.
func add(c *meshtest.Cluster, names ...string) []peer {
	peers := make([]peer, len(names))
	for i, name := range names {
		peers[i].Peer = c.Add(name, func(m *mesh.Mesh) { peers[i].coordinator = New(m, timeout) })
	}
	c.AwaitMesh(time.Minute, c.Peers...)
	time.Sleep(time.Second)
	return peers
}

func seeking(name string) wave.Report { return wave.Report{Peer: name, Size: layerSize} }

func (p peer) report(t *testing.T, key Key, report wave.Report) wave.Advice {
	advice, err := p.coordinator.Report(t.Context(), key, report)
	assert.NoError(t, err)
	return advice
}

func (p peer) seek(t *testing.T) wave.Advice { return p.report(t, layer, seeking(p.Name())) }

func (p peer) coordinated() int {
	p.coordinator.mu.Lock()
	defer p.coordinator.mu.Unlock()
	return len(p.coordinator.trees)
}

func TestPeersThatSeekTogetherGetOneLeaseFromThePeerThatRanksFirst(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := add(c, ranked()...)
		advice := make([]wave.Advice, len(peers))
		var reports sync.WaitGroup
		for i, p := range peers {
			reports.Go(func() { advice[i] = p.seek(t) })
		}
		reports.Wait()
		followers := slices.DeleteFunc(advice, func(a wave.Advice) bool { return a.Lease })
		require.Len(t, followers, len(peers)-1)
		for _, follower := range followers {
			assert.NotEmpty(t, follower.Parent)
		}
		assert.Equal(t, 1, peers[0].coordinated())
		assert.Zero(t, peers[1].coordinated())
	})
}

func TestEachRegistryHasItsOwnLeaseForABlob(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := add(c, "a", "b")
		assert.True(t, peers[0].seek(t).Lease)
		assert.True(t, peers[1].report(t, Key{Scope: "quay.io", Digest: layer.Digest}, seeking("b")).Lease)
	})
}

func TestUnreachableCoordinatorsCostOneTimeoutEachAndOnlyOnce(t *testing.T) {
	for _, test := range []struct{ unreachable, coordinator int }{{1, 1}, {wave.Successors, 2}} {
		meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
			peers := add(c, ranked()...)
			for _, p := range peers[:test.unreachable] {
				c.Network.Isolate(p.Host)
			}
			caller := peers[3]
			start := time.Now()
			assert.True(t, caller.seek(t).Lease)
			assert.WithinDuration(t, start.Add(time.Duration(test.unreachable)*timeout), time.Now(), 2*wave.LookupPatience)
			assert.Equal(t, 1, peers[test.coordinator].coordinated())

			start = time.Now()
			caller.seek(t)
			assert.Less(t, time.Since(start), timeout)
		})
	}
}

func TestPeersAgreeOnAStandInAtNoCostBeyondTwoTimeouts(t *testing.T) {
	names := rank.Order(layer.Digest, []string{"a", "b", "c", "d", "e", "f"})
	for name, lose := range map[string]func(*meshtest.Cluster, peer){
		"unreachable": func(c *meshtest.Cluster, p peer) { c.Network.Isolate(p.Host) },
		"stopped":     func(_ *meshtest.Cluster, p peer) { p.Close(false) },
	} {
		t.Run(name, func(t *testing.T) {
			meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
				peers := add(c, names...)
				for _, p := range peers[:3] {
					lose(c, p)
				}
				start := time.Now()
				assert.Equal(t, 1, countLeases(t, peers[3:]))
				assert.Less(t, time.Since(start), 2*timeout+2*wave.LookupPatience)
				assert.Equal(t, 1, peers[3].coordinated())
			})
		})
	}
}

// countLeases has the peers seek together.
func countLeases(t *testing.T, peers []peer) int {
	var leases atomic.Int32
	var reports sync.WaitGroup
	for _, p := range peers {
		reports.Go(func() {
			if p.seek(t).Lease {
				leases.Add(1)
			}
		})
	}
	reports.Wait()
	return int(leases.Load())
}

func TestABusyCoordinatorIsWaitedForButNotForEver(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		var busy atomic.Bool
		first := c.Add(ranked()[0], func(m *mesh.Mesh) {
			coordinator := New(m, timeout)
			mesh.Handle(m, coordinator.method, func(ctx context.Context, _ mesh.Member, r request) (wave.Advice, error) {
				if busy.Load() {
					return wave.Advice{}, mesh.ErrBusy
				}
				return coordinator.advise(ctx, r.Key, r.Report)
			})
		})
		peers := add(c, ranked()[1:]...)
		busy.Store(true)
		time.AfterFunc(10*timeout, func() { busy.Store(false) })
		assert.Equal(t, 1, countLeases(t, peers))

		busy.Store(true)
		advice, err := peers[1].coordinator.Report(t.Context(), layer, wave.Report{Peer: peers[1].Name(), State: wave.Following})
		require.ErrorIs(t, err, mesh.ErrBusy)
		assert.Equal(t, busyInterval, advice.Next)
		assert.Zero(t, peers[0].coordinated())
		assert.Equal(t, mesh.Alive, peers[1].View().Member(first.Name()).State)

		assert.Equal(t, 1, countLeases(t, peers))
		assert.Equal(t, 1, peers[0].coordinated())
	})
}

func TestAnAnnouncedHolderBecomesTheParentUnlessTheBlobIsSmall(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := add(c, ranked()...)
		small := Key{Scope: layer.Scope, Digest: "sha256:small"}
		peers[2].coordinator.Announce(layer, layerSize)
		peers[2].coordinator.Announce(small, 100)
		time.Sleep(time.Second)
		assert.Equal(t, peers[2].Name(), peers[3].seek(t).Parent)
		assert.True(t, peers[3].report(t, small, seeking(peers[3].Name())).Lease)
	})
}

func TestASharedLookupOutlivesTheCallerThatStartedIt(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		holder := add(c, ranked()[1:]...)[0]
		holder.coordinator.Announce(layer, layerSize)
		time.Sleep(time.Second)
		// The coordinator joins after the announcement, so its lookup has to cross the network.
		first := add(c, ranked()[0])[0]
		first.Host.SetLink(memnet.Link{Latency: 5 * time.Millisecond})

		var impatient sync.WaitGroup
		defer impatient.Wait()
		impatient.Go(func() {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Millisecond)
			defer cancel()
			_, _ = first.coordinator.Report(ctx, layer, seeking("impatient"))
		})
		time.Sleep(time.Millisecond)
		waiting := seeking("waiting")
		waiting.Avoid = []string{"impatient"}
		assert.Equal(t, holder.Name(), first.report(t, layer, waiting).Parent)
	})
}

func TestASuspectOrDepartedHolderIsNotAParent(t *testing.T) {
	for name, lose := range map[string]func(coordinator, holder peer){
		"suspect": func(coordinator, holder peer) { coordinator.Suspect(holder.Name()) },
		"departed": func(_, holder peer) {
			holder.Close(true)
			time.Sleep(30 * time.Second)
		},
	} {
		t.Run(name, func(t *testing.T) {
			meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
				peers := add(c, ranked()...)
				holder := peers[1]
				holder.report(t, layer, wave.Report{Peer: holder.Name(), State: wave.Complete, Size: layerSize})
				passThrough := wave.Report{Peer: peers[0].Name(), Size: layerSize, Passing: true}
				require.Equal(t, holder.Name(), peers[0].report(t, layer, passThrough).Parent)
				lose(peers[0], holder)
				assert.True(t, peers[0].seek(t).Lease)
			})
		})
	}
}

func TestTheNumberOfTreesIsBoundedAndEndedOnesAreDropped(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		p := add(c, "a")[0]
		fill := func(state wave.State) {
			for i := range maxTrees {
				p.report(t, Key{Digest: fmt.Sprint(i)}, wave.Report{Peer: "a", State: state})
			}
		}
		fill(wave.Leading)
		_, err := p.coordinator.Report(t.Context(), layer, seeking("a"))
		require.ErrorContains(t, err, "too many downloads")

		time.Sleep(time.Minute)
		fill(wave.Complete)
		assert.True(t, p.seek(t).Lease, "trees that only remember holders make way")
		assert.Equal(t, 1, p.coordinated())
	})
}
