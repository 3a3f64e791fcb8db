//go:build e2e && linux

package faults

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// startOnSmallDisks starts peers with the default thresholds. Between those, each disk has 6 MiB.
func startOnSmallDisks(t *testing.T, peers int) (scene, []mesh.Disk) {
	s := prepare(t, netlab.Local(), mesh.Config{Hosts: mesh.Loopback(peers), Flags: []string{"--replicas", "2"}})
	var disks []mesh.Disk
	for _, peer := range s.Peers {
		peer.DropFlag("--min-free")
		disks = append(disks, mesh.OwnDisk(t, peer, 400*mib))
	}
	require.NoError(t, s.Start(t.Context()))
	return s, disks
}

func (s scene) pin(t *testing.T, image origin.Image) {
	pin := api.Pin{Image: s.up.Address() + "/" + image.Repository + "@" + image.Digest.String()}
	_, err := s.Peers[0].API.SetPins(t.Context(), api.PinSet{Owner: "test-" + image.Digest.Encoded()[:8], Pins: []api.Pin{pin}})
	require.NoError(t, err)
}

func TestNearlyFullDisksKeepPinnedImagesAndStayClearOfDiskPressure(t *testing.T) {
	ctx := t.Context()
	s, disks := startOnSmallDisks(t, 2)
	first := s.Peers[0]
	unpinned := s.up.PushNew(repository, "unpinned", mib/2)
	require.NoError(t, s.pull(ctx, first, unpinned))
	_, err := first.AwaitHolders(ctx, waitTimeout, unpinned.Digest, 2)
	require.NoError(t, err)
	require.FileExists(t, first.BlobFile(unpinned.Digest))
	for _, disk := range disks {
		require.NoError(t, disk.FillTo(16.7))
	}

	pinnedFirst := s.up.PushNew(repository, "v1", 2*mib)
	s.pin(t, pinnedFirst)
	require.NoError(t, s.pull(ctx, first, pinnedFirst))
	pulledFirst := s.up.PushNew(repository, "v2", 2*mib)
	require.NoError(t, s.pull(ctx, first, pulledFirst))
	s.pin(t, pulledFirst)
	for _, image := range []origin.Image{pinnedFirst, pulledFirst} {
		_, err := first.AwaitHolders(ctx, waitTimeout, image.Digest, 2)
		require.NoError(t, err)
	}

	tooMuch := s.up.PushNew(repository, "v3", 4*mib)
	s.pin(t, tooMuch)
	require.NoError(t, s.pull(ctx, first, tooMuch))
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		status, err := first.API.Status(ctx)
		require.NoError(t, err)
		reported := slices.ContainsFunc(status.Problems, func(p api.Problem) bool { return p.Code == api.CodePinnedImagesDoNotFit })
		assert.True(t, reported, "%+v", status.Problems)
	}, waitTimeout, 200*time.Millisecond)

	for _, disk := range disks {
		free, err := disk.PercentFree()
		require.NoError(t, err)
		assert.Greater(t, free, 15.4)
	}
	s.up.Fail(testregistry.Down)
	for _, peer := range s.Peers {
		assert.NoError(t, s.pull(ctx, peer, pinnedFirst))
		assert.NoError(t, s.pull(ctx, peer, pulledFirst))
	}
	// A peer that has confirmed its replica to the other keeps it for some seconds more.
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		for _, peer := range s.Peers {
			assert.NoFileExists(t, peer.BlobFile(unpinned.Digest))
		}
	}, waitTimeout, 200*time.Millisecond, "the unpinned image makes way")
}

func TestPinnedImagesGoToPeersWithRoomBeforeANearlyFullDisk(t *testing.T) {
	ctx := t.Context()
	s, disks := startOnSmallDisks(t, 3)
	full := s.Peers[0]
	require.NoError(t, disks[0].FillTo(16.7))
	for i := range 3 {
		image := s.up.PushNew(fmt.Sprint("team/app", i), "v1", mib)
		s.pin(t, image)
		require.NoError(t, s.pull(ctx, full, image))
		holders, err := full.AwaitHolders(ctx, waitTimeout, image.Digest, 2)
		require.NoError(t, err)
		assert.NotContains(t, holders, full.Name)
	}
}
