//go:build e2e && linux

package faults

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

// --max-size is far above the disk's size, so that only the disk itself says no.
func TestAFullDiskFailsNoPull(t *testing.T) {
	ctx := t.Context()
	s := prepare(t, netlab.Local(), mesh.Config{Hosts: mesh.Loopback(1), Flags: []string{"--max-size", "1GiB"}})
	peer := s.Peers[0]
	disk := mesh.OwnDisk(t, peer, 24*mib)
	require.NoError(t, s.Start(ctx))

	require.NoError(t, s.pull(ctx, peer, s.up.PushNew(repository, "larger-than-the-disk", 48*mib)))
	earlier := s.up.PushNew(repository, "earlier", mib)
	require.NoError(t, s.pull(ctx, peer, earlier))
	_, err := peer.AwaitHolders(ctx, waitTimeout, earlier.Digest, 1)
	require.NoError(t, err)

	require.NoError(t, disk.Fill())
	s.up.Fail(testregistry.Down)
	assert.NoError(t, s.pull(ctx, peer, earlier))
	peer.Kill()
	require.NoError(t, peer.Start(ctx), "starting on a full disk")
	assert.NoError(t, s.pull(ctx, peer, earlier))
	s.up.Fail(testregistry.Healthy)
	assert.NoError(t, s.pull(ctx, peer, s.up.PushNew(repository, "while-full", 4*mib, 1000)))

	require.NoError(t, disk.Free())
	later := s.up.PushNew(repository, "later", 4*mib)
	require.NoError(t, s.pull(ctx, peer, later))
	_, err = peer.AwaitHolders(ctx, waitTimeout, later.Digest, 1)
	assert.NoError(t, err, "caching resumes")
}

func TestADiskThatFillsInMidBlobFailsNoPullOfTheRollout(t *testing.T) {
	const size = 16 * mib
	s := prepare(t, netlab.Local(), mesh.Config{Hosts: mesh.Loopback(3), Flags: []string{"--max-size", "1GiB"}})
	disk := mesh.OwnDisk(t, s.Peers[0], 64*mib)
	require.NoError(t, s.Start(t.Context()))
	s.up.SetRate(8 * mib)
	image := s.up.PushNew(repository, "v1", size)
	var pulls []<-chan error
	for i, peer := range s.Peers {
		pulls = append(pulls, s.background(t, peer, image))
		s.awaitSent(t, int64(i+1)*mib)
	}
	require.NoError(t, disk.Fill())
	require.Less(t, s.up.Counts().BlobBytes, int64(size), "the disk filled too late to test anything")
	for _, pull := range pulls {
		assert.NoError(t, <-pull)
	}
}

func TestCopiesPassOverAPeerWithAFullDisk(t *testing.T) {
	ctx := t.Context()
	s := prepare(t, netlab.Local(), mesh.Config{Hosts: mesh.Loopback(4), Flags: []string{"--max-size", "1GiB"}})
	full := s.Peers[3]
	disk := mesh.OwnDisk(t, full, 24*mib)
	require.NoError(t, s.Start(ctx))
	require.NoError(t, disk.Fill())
	// Of several repositories, some would be placed on the full peer.
	var images []origin.Image
	for i := range 8 {
		images = append(images, s.up.PushNew(fmt.Sprint("team/app", i), "v1", mib))
		require.NoError(t, s.pull(ctx, s.Peers[0], images[i]))
	}
	for _, image := range images {
		holders, err := s.Peers[0].AwaitHolders(ctx, waitTimeout, image.Digest, 3)
		require.NoError(t, err)
		assert.NotContains(t, holders, full.Name)
	}
	s.up.Fail(testregistry.Down)
	for _, image := range images {
		assert.NoError(t, s.pull(ctx, full, image))
	}
}
