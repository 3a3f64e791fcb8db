//go:build e2e

package faults

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

func TestAHalfFetchedBlobResumesAfterAKill(t *testing.T) {
	const size = 64 * mib
	s := onLoopback(t, 1, nil)
	peer, image := s.Peers[0], s.up.PushNew(repository, "v1", size)
	s.up.SetRate(24 * mib)
	pull := s.background(t, peer, image)
	s.awaitSent(t, size*5/8)
	peer.Kill()
	require.Error(t, <-pull)
	require.NoFileExists(t, peer.BlobFile(image.Layers[0]), "an unfinished blob is visible")

	require.NoError(t, peer.Start(t.Context()))
	require.NoError(t, s.pull(t.Context(), peer, image))
	copies := float64(s.up.Counts().BlobBytes) / size
	t.Logf("upstream sent %.2f copies", copies)
	assert.Less(t, copies, 1.25, "starting again from nothing costs 1.6")
}

func TestSIGTERMFinishesTheResponsesUnderWay(t *testing.T) {
	const size = 16 * mib
	s := onLoopback(t, 2, nil)
	leaving, staying := s.Peers[0], s.Peers[1]
	image := s.up.PushNew(repository, "v1", size)
	s.up.SetRate(6 * mib)
	own := s.background(t, leaving, image)
	s.awaitSent(t, 2*mib)
	child := s.background(t, staying, image)
	s.awaitSent(t, 4*mib)
	require.NoError(t, leaving.Process().Signal(syscall.SIGTERM))
	require.Less(t, s.up.Counts().BlobBytes, int64(size), "the signal came too late to test anything")

	assert.NoError(t, <-own)
	assert.NoError(t, <-child)
	assert.NoError(t, leaving.Process().Wait(30*time.Second), "the exit status")
	assert.NoError(t, mesh.AwaitMembers(t.Context(), waitTimeout, []*mesh.Peer{staying}))
}

func TestTheMeshComesBackFromAPowerCutWithoutItsSeeds(t *testing.T) {
	s := onLoopback(t, 6, threeZones)
	image, _ := s.replicated(t, "v1", mib)
	// The time is part of what is tested: all that a peer has known for a second must be on its disk.
	time.Sleep(time.Second)
	s.up.Fail(testregistry.Down)
	for _, peer := range s.Peers {
		peer.Kill()
	}
	// --join names only the first two, so the others must remember each other.
	rest := s.Peers[2:]
	for _, peer := range slices.Backward(rest) {
		require.NoError(t, peer.Start(t.Context()))
	}
	require.NoError(t, mesh.AwaitMembers(t.Context(), waitTimeout, rest))
	for _, peer := range rest {
		assert.NoError(t, s.pull(t.Context(), peer, image))
	}
	require.NoError(t, s.Start(t.Context()))
	for _, peer := range s.Peers[:2] {
		assert.NoError(t, s.pull(t.Context(), peer, image))
	}
}
