package mesh_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/meshtest"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

var whoAmI = mesh.Method[struct{}, string]{Name: "who", Patience: 400 * time.Millisecond}

// formed starts peers that serve whoAmI, and waits until they are one mesh.
func formed(c *meshtest.Cluster, size int) []*meshtest.Peer {
	for i := range size {
		c.Add(fmt.Sprint("n", i), func(m *mesh.Mesh) {
			mesh.Handle(m, whoAmI, func(_ context.Context, from mesh.Member, _ struct{}) (string, error) { return from.Name, nil })
		})
	}
	c.AwaitMesh(time.Minute, c.Peers...)
	return c.Peers
}

func call(t *testing.T, from, to *meshtest.Peer) error {
	name, err := mesh.Call(t.Context(), from.Mesh, to.Name(), whoAmI, struct{}{})
	if err == nil {
		assert.Equal(t, from.Name(), name)
	}
	return err
}

func providers(t *testing.T, p *meshtest.Peer, key string) (names []string) {
	p.Find(t.Context(), key, func(m mesh.Member) bool {
		names = append(names, m.Name)
		return true
	})
	return names
}

func TestAMeshFormsFromOneSeedAndThenIsQuiet(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := formed(c, 16)
		time.Sleep(10 * time.Second)
		peers[3].Announce("key")
		time.Sleep(time.Second)
		for _, p := range peers {
			require.NoError(t, call(t, p, peers[7]))
			assert.Equal(t, []string{"n3"}, providers(t, p, "key"))
		}

		before := peers[0].Host.Stats()
		callsBefore := peers[0].Host.Stats(meshtest.CallPort)
		time.Sleep(time.Minute)
		assert.Less(t, peers[0].Host.Stats().BytesSent-before.BytesSent, int64(60*2000), "an idle peer sends under 2 kB a second")
		assert.Equal(t, callsBefore.Dialed, peers[0].Host.Stats(meshtest.CallPort).Dialed, "connections for calls are kept")
	})
}

func TestAPeerThatLosesPowerIsSuspectAtOnceAndDeadWithinSeconds(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := formed(c, 8)
		caller := peers[0]
		lost := peers[7]
		require.NoError(t, call(t, caller, lost))
		c.Network.Isolate(lost.Host)
		lost.Close(false)

		start := time.Now()
		require.ErrorContains(t, call(t, caller, lost), "no response")
		assert.Equal(t, whoAmI.Patience, time.Since(start))
		assert.Equal(t, mesh.Suspect, caller.View().Member(lost.Name()).State)

		took := c.AwaitMesh(time.Minute, peers[:7]...)
		assert.Greater(t, took, 4*time.Second, "a peer has this long to refute a suspicion")
		assert.Equal(t, mesh.Dead, caller.View().Member(lost.Name()).State)
	})
}

func TestAPartitionHeals(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := formed(c, 8)
		left := peers[:3]
		right := peers[3:]
		heal := c.Network.Partition(meshtest.Hosts(left...), meshtest.Hosts(right...))
		c.AwaitMesh(2*time.Minute, left...)
		c.AwaitMesh(2*time.Minute, right...)
		require.NoError(t, call(t, right[0], right[1]))
		time.Sleep(2 * time.Minute) // memberlist stops gossiping to the dead after 30 s

		heal()
		c.AwaitMesh(time.Minute, peers...)
		require.NoError(t, call(t, left[1], right[1]))
		right[1].Announce("key")
		c.Await(time.Minute, "the DHT spans both sides", func() bool {
			return slices.Contains(providers(t, left[1], "key"), right[1].Name())
		})
	})
}

func TestAPeerWhoseCallsAreBlockedStaysSuspectUntilTheyGetThrough(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		heal := c.Network.Block(memnet.Rule{Port: meshtest.CallPort})
		a := c.Add("a")
		c.Add("b")
		time.Sleep(time.Minute)
		assert.Equal(t, mesh.Suspect, a.View().Member("b").State)
		heal()
		c.AwaitMesh(10*time.Second, c.Peers...)
	})
}

func TestACallThatItsCallerCancelsCausesNoSuspicion(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := formed(c, 2)
		time.Sleep(time.Second)
		c.Network.Isolate(peers[1].Host)
		ctx, cancel := context.WithTimeout(t.Context(), whoAmI.Patience/2)
		defer cancel()
		_, err := mesh.Call(ctx, peers[0].Mesh, "n1", whoAmI, struct{}{})
		require.Error(t, err)
		assert.Equal(t, mesh.Alive, peers[0].View().Member("n1").State)
	})
}

func TestLeavingDuringABroadcastTellsTheOthers(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := formed(c, 4)
		peers[1].SetOffer(mesh.Offer{Draining: true})
		time.Sleep(time.Millisecond)
		peers[1].Close(true)
		c.Await(time.Minute, "it has left", func() bool { return peers[0].View().Member("n1").State == mesh.Left })
	})
}

func TestAProbeNamesTheBlockedPortAndItsDirection(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		peers := formed(c, 2)
		c.Network.Block(memnet.Rule{To: meshtest.Hosts(peers[0]), Port: meshtest.GossipPort, Protocol: "tcp", Refuse: true})
		probing := peers[0].Probe(t.Context(), peers[0].View().Member("n1"))
		failures := func(ports []mesh.Port) (names []string) {
			for _, port := range ports {
				if port.Failure != "" {
					names = append(names, port.Name)
				}
			}
			return names
		}
		// Nothing serves the blob ports here, so their handshakes time out.
		assert.Equal(t, []string{"TCP 7442"}, failures(probing.Out))
		assert.Equal(t, []string{"TCP 7440", "TCP 7442"}, failures(probing.In))
		assert.Zero(t, probing.Skew)
	})
}

func TestABusyPeerIsCalledAgainAndIsNotSuspect(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		method := mesh.Method[time.Time, struct{}]{Name: "busy.until", Patience: 400 * time.Millisecond}
		caller := c.Add("caller")
		c.Add("busy", func(m *mesh.Mesh) {
			mesh.Handle(m, method, func(_ context.Context, _ mesh.Member, until time.Time) (struct{}, error) {
				if time.Now().Before(until) {
					return struct{}{}, mesh.ErrBusy
				}
				return struct{}{}, nil
			})
		})
		c.AwaitMesh(time.Minute, c.Peers...)
		before := caller.View().Member("busy")
		start := time.Now()
		until := start.Add(5 * time.Second)
		_, err := mesh.Call(t.Context(), caller.Mesh, "busy", method, until)
		require.ErrorIs(t, err, mesh.ErrBusy)
		assert.Less(t, time.Since(start), method.Patience+10*time.Millisecond)

		method.BusyPatience = 10 * time.Second
		_, err = mesh.Call(t.Context(), caller.Mesh, "busy", method, until)
		require.NoError(t, err)
		assert.Less(t, c.Peers[1].CallsServed()[method.Name], 25, "the delays grow")
		assert.Equal(t, before, caller.View().Member("busy"))
	})
}

func TestInALargerMeshOnlyNeighboursStayConnected(t *testing.T) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		const fullMesh = 33
		peers := formed(c, fullMesh+1)
		for _, p := range peers {
			require.NoError(t, call(t, p, peers[0]))
		}
		time.Sleep(30 * time.Second)
		dialed := peers[0].Host.Stats(meshtest.CallPort).Dialed
		time.Sleep(20 * time.Second)
		for _, p := range peers {
			assert.Equal(t, len(p.Neighbours()), p.Host.Stats(meshtest.CallPort).Open, p.Name())
		}
		assert.Equal(t, dialed, peers[0].Host.Stats(meshtest.CallPort).Dialed)
	})
}
