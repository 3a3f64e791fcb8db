//go:build e2e

package faults

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

func TestBothSidesOfAPartitionServeAndThenMerge(t *testing.T) {
	// Gossip forgets the dead after 30 s, and from then on would never find them by itself.
	const pastForgetting = 35 * time.Second
	ctx := t.Context()
	network, hosts := mesh.Hosts(t, 8)
	s := prepare(t, hosts[0], mesh.Config{Hosts: hosts[1:], Zones: threeZones, Flags: []string{"--repair-delay", "1s"}})
	require.NoError(t, s.Start(ctx))
	old, holders := s.replicated(t, "prod", mib)

	// The island has one holder and two others, and no way to upstream.
	island := append([]*mesh.Peer{holders[0]}, s.Except(holders...)[:2]...)
	mainland := s.Except(island...)
	var cut []*netlab.Host
	for _, peer := range island {
		cut = append(cut, peer.Host)
	}
	require.NoError(t, network.Split(cut...))
	for _, peer := range []*mesh.Peer{island[1], mainland[len(mainland)-1]} {
		assert.NoError(t, s.pull(ctx, peer, old))
	}
	for _, side := range [][]*mesh.Peer{island, mainland} {
		require.NoError(t, mesh.AwaitMembers(ctx, waitTimeout, side))
	}
	apart := time.Now()
	for _, side := range [][]*mesh.Peer{island, mainland} {
		_, err := side[0].AwaitHolders(ctx, 30*time.Second, old.Digest, 3)
		require.NoError(t, err, "each side repairs for itself")
	}

	// Each side writes something that the other cannot hear of.
	moved := s.up.PushNew(repository, "prod", mib)
	require.NoError(t, s.pull(ctx, mainland[0], moved))
	_, err := mainland[0].AwaitHolders(ctx, waitTimeout, moved.Digest, 3)
	require.NoError(t, err)
	pin := api.Pin{Image: s.up.Address() + "/" + repository + "@" + old.Digest.String(), Copies: api.AllPeers}
	_, err = island[0].API.SetPins(ctx, api.PinSet{Owner: "island", Pins: []api.Pin{pin}})
	require.NoError(t, err)
	s.up.Fail(testregistry.Down)
	// The length of the partition is what is tested.
	time.Sleep(pastForgetting - time.Since(apart))

	require.NoError(t, network.Heal(cut...))
	healed := time.Now()
	require.NoError(t, mesh.AwaitMembers(ctx, waitTimeout, s.Peers))
	t.Logf("merged after %v", time.Since(healed).Round(100*time.Millisecond))
	for _, peer := range s.Peers {
		assert.NoError(t, s.pull(ctx, peer, moved), "the tag went back")
	}
	for _, peer := range s.Peers {
		assert.NoError(t, poll.Until(ctx, waitTimeout, func(ctx context.Context) error {
			pins, err := peer.API.Pins(ctx)
			if err == nil && !slices.ContainsFunc(pins.Sets, func(set api.PinSet) bool { return slices.Contains(set.Pins, pin) }) {
				return fmt.Errorf("%s has not heard of the island's pin", peer)
			}
			return err
		}))
	}
	_, err = mainland[0].AwaitHolders(ctx, waitTimeout, old.Digest, len(s.Peers))
	assert.NoError(t, err)
}
