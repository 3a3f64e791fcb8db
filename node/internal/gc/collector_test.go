package gc_test

import (
	"os"
	"slices"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/gc"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

const (
	layerSize = 1 << 20
	// twoImages is a quota that has room for two images and the records, and not for a third.
	twoImages = 3 * layerSize
)

func push(c *nodetest.Cluster, tag string, size int64) *testregistry.Image {
	return c.Push(tag, testregistry.NewImage(testregistry.Spec{Seed: int(tag[0]), Layers: []int64{size}}))
}

// fill gives a peer with the quota twoImages the images "a" and then "b".
func fill(c *nodetest.Cluster, p *nodetest.Peer) (older, newer *testregistry.Image) {
	older = push(c, "a", layerSize)
	newer = push(c, "b", layerSize)
	p.Prefetch("a", "")
	p.Prefetch("b", "")
	return older, newer
}

func expiry(after time.Duration) func(*nodetest.Options) {
	return func(o *nodetest.Options) { o.Policy.Expiry = after }
}

func TestTheLeastRecentlyUsedImageIsEvictedWhenNoPeerHasRoom(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(nodetest.MaxSize(twoImages))
		usedAgain, unused := fill(c, p)
		p.Prefetch("a", "")
		push(c, "c", layerSize)
		p.Prefetch("c", "")
		assert.True(t, p.Stores(usedAgain))
		assert.False(t, p.Stores(unused))
	})
}

func TestNeitherAPinnedImageNorOneInUseIsEvictedAndThePullIsPassedThrough(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(nodetest.MaxSize(twoImages))
		pinned, inUse := fill(c, p)
		p.Pin("a", 0)
		done := p.Replicas.Use(nodetest.ID(inUse))
		defer done()

		third := push(c, "c", layerSize)
		_, err := p.Pull("c", "")
		require.NoError(t, err)
		time.Sleep(5 * time.Second)
		assert.True(t, p.Stores(pinned))
		assert.True(t, p.Stores(inUse))
		assert.False(t, p.Stores(third))
	})
}

func TestNothingIsEvictedForAnImageThatCannotFitAnyway(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(nodetest.MaxSize(twoImages))
		older, newer := fill(c, p)
		c.Push("huge", testregistry.NewImage(testregistry.Spec{Layers: []int64{2 * layerSize, 2 * layerSize}}))
		_, _, err := p.Backend.Prefetch(t.Context(), nodetest.Tagged("huge"), oci.Credential{}, false)
		require.ErrorIs(t, err, store.ErrNoRoom)
		assert.True(t, p.Stores(older))
		assert.True(t, p.Stores(newer))
	})
}

func TestAWantedReplicaIsEvictedOnlyForAnItemThatIsKnownToExist(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(nodetest.MaxSize(twoImages))
		older, _ := fill(c, p)
		item := record.Item{Digest: digest.FromString("new"), Size: layerSize}
		id := record.ImageID{Repo: nodetest.Repo, Digest: item.Digest}
		allocation := gc.Allocation{Image: id, Item: item, Registry: nodetest.Registry}
		_, err := p.Collector.Allocate(t.Context(), allocation)
		require.ErrorIs(t, err, store.ErrNoRoom)
		assert.True(t, p.Stores(older))

		allocation.Exists = true
		sparse, err := p.Collector.Allocate(t.Context(), allocation)
		require.NoError(t, err)
		sparse.Close()
		assert.False(t, p.Stores(older))
	})
}

func TestASurplusReplicaIsEvictedOnlyIfTheWantedOneIsReallyOnItsHoldersDisk(t *testing.T) {
	for name, intact := range map[string]bool{"intact": true, "deleted": false} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				peers := c.AddPeers(2, nodetest.Replicas(1), nodetest.MaxSize(twoImages))
				image := push(c, "a", layerSize)
				for _, p := range peers {
					_, err := p.Pull("a", "")
					require.NoError(t, err)
				}
				time.Sleep(time.Second)
				require.Len(t, c.Holders(image), 2)
				if peers[0].State(image).OwnWanted {
					slices.Reverse(peers)
				}
				surplus := peers[0]
				if !intact {
					require.NoError(t, os.Remove(peers[1].BlobPath(image.Largest.Digest)))
				}

				item := record.Item{Digest: digest.FromString("new"), Size: 2 * layerSize}
				sparse, err := surplus.Collector.Allocate(t.Context(), gc.Allocation{Item: item, Registry: nodetest.Registry})
				if err == nil {
					sparse.Close()
				}
				assert.Equal(t, intact, err == nil, err)
				assert.Equal(t, !intact, surplus.Stores(image))
			})
		})
	}
}

func TestAnExpiredImageIsRemovedUnlessItIsPinnedOrInUse(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(expiry(20 * time.Second))
		pinned, inUse := fill(c, p)
		p.Pin("a", 0)
		done := p.Replicas.Use(nodetest.ID(inUse))
		time.Sleep(30 * time.Second)
		assert.True(t, p.Stores(inUse))

		done()
		time.Sleep(time.Second)
		assert.False(t, p.Stores(inUse))
		assert.True(t, p.Stores(pinned))
	})
}

func TestAFailedWriteKeepsAPeerFromTakingReplicasForAWhile(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		p.Collector.WriteFailed(store.ErrDisk)
		time.Sleep(2 * time.Second)
		assert.False(t, p.Collector.CanStore(replica.State{}, 0, true))
		assert.Zero(t, p.Mesh.View().Member(p.Name).Room)

		time.Sleep(15 * time.Second)
		assert.True(t, p.Collector.CanStore(replica.State{}, 1, false))
		assert.Positive(t, p.Mesh.View().Member(p.Name).Room)
		p.Availability.SetDraining(true)
		assert.False(t, p.Collector.CanStore(replica.State{}, 1, false), "nor does a draining peer take any")
	})
}

func TestTheScrubFindsADamagedBlobThatNobodyReads(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(func(o *nodetest.Options) { o.ScrubRate = 8 << 20 })
		image := c.Push("v1", nodetest.NewImage(1))
		p.Prefetch("v1", "")
		c.Upstream.Fail(testregistry.Down)
		require.NoError(t, os.WriteFile(p.BlobPath(image.Largest.Digest), make([]byte, image.Largest.Size), 0o600))
		c.Await("the replica no longer counts", func() bool { return len(c.Holders(image)) == 0 })
	})
}
