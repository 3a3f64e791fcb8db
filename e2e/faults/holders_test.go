//go:build e2e

package faults

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

func TestEveryPeerFindsAnImageASecondAfterItsPull(t *testing.T) {
	s := onLoopback(t, 6, threeZones, "--replicas", "1")
	image := s.up.PushNew(repository, "v1", mib)
	require.NoError(t, s.pull(t.Context(), s.Peers[0], image))
	time.Sleep(time.Second) // the promise under test
	s.up.Fail(testregistry.Down)
	var pulls []<-chan error
	for _, peer := range s.Peers[1:] {
		pulls = append(pulls, s.background(t, peer, image))
	}
	for _, pull := range pulls {
		assert.NoError(t, <-pull)
	}
}

// Each zone in turn has the only holder left. The peer that first pulled may have a fourth replica, and loses it too.
func TestNinePeersLoseAnyTwoOfThreeHolders(t *testing.T) {
	for _, zone := range threeZones {
		t.Run("the survivor is in zone "+zone, func(t *testing.T) {
			s := onLoopback(t, 9, threeZones, "--repair-delay", "1s")
			// Pulls make replicas of their own, so repair is seen on an image that nobody pulls.
			idle, idleHolders := s.replicated(t, "idle", mib)
			image, holders := s.replicated(t, "wanted", 8*mib, mib)
			s.up.Fail(testregistry.Down)
			survivor := holders[slices.IndexFunc(holders, func(p *mesh.Peer) bool { return p.Zone == zone && slices.Contains(idleHolders, p) })]
			var lost []*mesh.Peer
			for _, holder := range slices.Concat(holders, idleHolders) {
				if holder != survivor {
					holder.Kill()
					lost = append(lost, holder)
				}
			}
			killed := time.Now()

			strangers := s.Except(append(lost, survivor)...)
			s.timedPull(t, strangers[0], image, 2*time.Second)
			for _, peer := range s.Except(lost...) {
				assert.NoError(t, s.pull(t.Context(), peer, image))
			}
			repaired, err := survivor.AwaitHolders(t.Context(), 30*time.Second-time.Since(killed), idle.Digest, 3)
			require.NoError(t, err)
			t.Logf("three replicas again after %v", time.Since(killed).Round(100*time.Millisecond))
			for _, holder := range s.Named(repaired...) {
				assert.True(t, holder.Running(), "%s is dead, and counted", holder)
				assert.NoError(t, holder.CheckBlob(idle.Layers[0]))
			}
		})
	}
}

func TestFrozenHoldersCostAPullUnderThreeSeconds(t *testing.T) {
	s := onLoopback(t, 9, threeZones)
	for round := range 3 {
		t.Run(fmt.Sprint("holder ", round, " is left"), func(t *testing.T) {
			s.up.Fail(testregistry.Healthy)
			require.NoError(t, mesh.AwaitMembers(t.Context(), waitTimeout, s.Peers))
			image, holders := s.replicated(t, fmt.Sprint("v", round), 4*mib, mib, mib)
			s.up.Fail(testregistry.Down)
			for i, holder := range holders {
				if i != round {
					freeze(t, holder)
				}
			}
			s.timedPull(t, s.Except(holders...)[round], image, 3*time.Second)
		})
	}
}

func TestAFrozenCoordinatorCostsAPullUnderThreeSeconds(t *testing.T) {
	s := onLoopback(t, 5, nil)
	image := s.coordinatedBy(t, s.Peers[3], "v1", mib)
	freeze(t, s.Peers[3])
	freeze(t, s.Peers[4])
	s.timedPull(t, s.Peers[0], image, 3*time.Second)
}

func freeze(t *testing.T, peer *mesh.Peer) {
	t.Helper()
	require.NoError(t, peer.Freeze())
	t.Cleanup(func() { require.NoError(t, peer.Thaw()) })
}
