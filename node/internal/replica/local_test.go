package replica_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// standalone is the membership and the records of a peer that has neither other peers nor images.
type standalone struct{ replica.Records }

func (standalone) Name() string                       { return "n0" }
func (standalone) View() *mesh.View                   { return &mesh.View{} }
func (standalone) Image(record.ImageID) *record.Image { return nil }
func (standalone) All(record.Kind) []record.Entry     { return nil }

// slowDisk is a blob store whose unlinks take as long as the function does.
type slowDisk func()

func (slowDisk) Has(digest.Digest, int64) bool      { return false }
func (unlink slowDisk) Detach(digest.Digest) func() { return unlink }

// This test uses real time, because a wait for a mutex would stop the fake clock.
func TestASlowUnlinkDoesNotBlockANewPull(t *testing.T) {
	var local *replica.Local
	unlinks := 0
	local = replica.NewLocal(nil, standalone{}, standalone{}, slowDisk(func() {
		unlinks++
		marked := make(chan struct{})
		go func() {
			defer close(marked)
			local.MarkPresent(nodetest.ID(nodetest.NewImage(1)))
		}()
		select {
		case <-marked:
		case <-time.After(time.Minute):
			t.Error("MarkPresent waits for the unlink")
		}
	}), replica.NewChanges())
	local.Remove(nil, []digest.Digest{digest.FromString("unlisted")})
	assert.Equal(t, 1, unlinks)
}

func TestRemoveKeepsTheBlobsThatAnotherLocalImageLists(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		base := c.Push("base", nodetest.NewImage(1))
		derived := c.Push("derived", testregistry.NewImage(testregistry.Spec{Seed: 2, Layers: []int64{1024}, Shared: base.Blobs[:1]}))
		p.Prefetch("base", "")
		p.Prefetch("derived", "")

		assert.Equal(t, 1, p.Replicas.Remove([]record.ImageID{nodetest.ID(base)}, []digest.Digest{derived.Digest}))
		assert.False(t, p.State(base).Own.Present)
		assert.False(t, p.Stores(base))
		assert.True(t, p.Replicas.Has(p.State(derived).Contents.Items()...))
	})
}

func TestAnImageIsNotRemovedUntilItsLastUserIsDone(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1))
		p.Prefetch("v1", "")
		ids := []record.ImageID{nodetest.ID(image)}
		firstDone := p.Replicas.Use(ids[0])
		secondDone := p.Replicas.Use(ids[0])

		firstDone()
		firstDone() // a repeated call does not end the other use
		assert.Zero(t, p.Replicas.Remove(ids, nil))
		assert.True(t, p.Stores(image))
		secondDone()
		assert.Equal(t, 1, p.Replicas.Remove(ids, nil))
	})
}

func TestAStoredBlobCountsOnlyOnceItIsVerifiedForTheRepository(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1))
		p.Prefetch("v1", "")
		item := record.Item{Digest: image.Largest.Digest, Size: image.Largest.Size}
		assert.False(t, p.Replicas.Has(item))
		item.Verified = true
		assert.True(t, p.Replicas.Has(item))
	})
}

func TestRecheckWithdrawsOnlyThePlatformThatLostABlobAndReportsThatOnce(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		platforms := []string{"linux/amd64", "linux/arm64"}
		p := c.Add(func(o *nodetest.Options) { o.Policy.Platforms = platforms })
		image := c.Push("v1", nodetest.NewImage(1, platforms...))
		p.Prefetch("v1", "")
		c.Upstream.Fail(testregistry.Down)
		updated := p.State(image).Own.Updated
		assert.False(t, p.Replicas.Recheck(nodetest.ID(image)))
		assert.Equal(t, updated, p.State(image).Own.Updated, "an unchanged status is not written again")

		require.True(t, p.Blobs.Remove(image.Blobs[0].Digest))
		assert.True(t, p.Replicas.Recheck(nodetest.ID(image)))
		assert.Equal(t, "linux/arm64", p.State(image).Own.Platforms)
		assert.False(t, p.Replicas.Recheck(nodetest.ID(image)))
	})
}

func TestOldStatusesOfUnknownPeersAreDroppedOnlyWhenThereAreMany(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		for stale, want := range map[int]int{16: 17, 17: 1} {
			image := c.Push("v1", nodetest.NewImage(stale))
			p.Prefetch("v1", "")
			update := &record.Image{Root: nodetest.Root(image)}
			updated := record.TimestampOf(time.Now().Add(-8 * 24 * time.Hour))
			for n := range stale {
				status := record.ReplicaStatus{Peer: fmt.Sprintf("gone%02d", n), Updated: updated, Present: true}
				update.Replicas = append(update.Replicas, status)
			}
			p.Records.Write(record.Entry{Repo: nodetest.Repo, Image: update})
			p.Replicas.SetMigrating(nodetest.ID(image), true)
			assert.Len(t, p.State(image).Image.Replicas, want)
		}
	})
}
