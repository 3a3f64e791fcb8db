//go:build e2e

package faults

import (
	"context"
	"fmt"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

func TestEightPeersCostUpstreamOneCopy(t *testing.T) {
	s := onLoopback(t, 8, threeZones)
	image := s.up.PushNew(repository, "v1", 24*mib, 4*mib, mib)
	// Upstream stops half-way until every peer has had bytes.
	gate := s.up.Hold(image.Layers[0], 12*mib)
	defer gate.Release()
	ctx, cancel := context.WithTimeout(t.Context(), waitTimeout/2)
	defer cancel()
	var pulls []<-chan error
	for _, peer := range s.Peers {
		pulls = append(pulls, s.background(t, peer, image))
	}
	for _, peer := range s.Peers {
		client := peer.Client(s.up.Address(), repository)
		_, err := client.Resolve(ctx, image.Tag)
		require.NoError(t, err)
		body, err := client.OpenBlob(ctx, image.Layers[0])
		require.NoError(t, err)
		_, err = io.CopyN(io.Discard, body, 1)
		require.NoError(t, err, "%s has no byte of the unfinished layer", peer)
		body.Close()
	}
	gate.Release()
	for _, pull := range pulls {
		require.NoError(t, <-pull)
	}
	assert.LessOrEqual(t, float64(s.up.Counts().BlobBytes)/float64(image.Size), 1.05, "copies from upstream")
	assert.Equal(t, 2, s.up.Counts().ManifestGets, "one for the index and one for the manifest")
}

// Four peers join a distribution tree one after another, so the first has the lease and the next two are parents.
func TestADistributionTreeSurvivesLosingAnyPeerInMidBlob(t *testing.T) {
	const size = 12 * mib
	s := onLoopback(t, 5, nil)
	s.up.SetRate(6 * mib)
	tree := s.Peers[:4]
	kill := func(p *mesh.Peer) error { p.Kill(); return nil }
	for i, c := range []struct {
		name                string
		victim, coordinator int
		fault               func(*mesh.Peer) error
	}{
		{"the lease holder is killed", 0, 4, kill},
		{"the first parent is killed", 1, 4, kill},
		{"the second parent is killed", 2, 4, kill},
		{"the last child is killed", 3, 4, kill},
		{"the coordinator is killed", 4, 4, kill},
		{"a lease holder that coordinates is killed", 0, 0, kill},
		{"a parent that coordinates is killed", 1, 1, kill},
		{"the lease holder freezes", 0, 4, (*mesh.Peer).Freeze},
		{"a parent that coordinates freezes", 1, 1, (*mesh.Peer).Freeze},
	} {
		t.Run(c.name, func(t *testing.T) {
			require.NoError(t, s.Start(t.Context()))
			victim := s.Peers[c.victim]
			defer victim.Kill()
			image := s.coordinatedBy(t, s.Peers[c.coordinator], fmt.Sprint("v", i), size)
			before, started := s.up.Counts().BlobBytes, time.Now()
			var pulls []<-chan error
			for i, peer := range tree {
				pulls = append(pulls, s.background(t, peer, image))
				s.awaitSent(t, before+int64(i+1)*mib)
			}
			require.NoError(t, c.fault(victim))
			require.Less(t, s.up.Counts().BlobBytes-before, int64(size), "the fault came too late to test anything")
			for i, pull := range pulls {
				if tree[i] != victim {
					assert.NoError(t, <-pull)
				}
			}
			t.Logf("the 2 s download took %v and %.2f upstream copies", time.Since(started).Round(time.Millisecond),
				float64(s.up.Counts().BlobBytes-before)/size)
		})
	}
}

// coordinatedBy pushes images with one layer until the peer is that layer's coordinator.
func (s scene) coordinatedBy(t *testing.T, coordinator *mesh.Peer, tag string, size int64) origin.Image {
	t.Helper()
	for range 200 {
		image := s.up.PushNew(repository, tag, size)
		if slices.Index(rank.Order(image.Layers[0].String(), mesh.Names(s.Peers)), coordinator.Name) == 0 {
			return image
		}
	}
	require.FailNow(t, "no layer ranks "+coordinator.Name+" first")
	return origin.Image{}
}
