package gc_test

import (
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
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// fiveImages is a quota that five images fill past the high watermark, and four not even to the low one.
const fiveImages = 5*layerSize + 3*layerSize/4

// fillWithSurplus returns a peer that has five images whose wanted replicas are on holder, least recently used first.
func fillWithSurplus(t *testing.T, c *nodetest.Cluster) (full, holder *nodetest.Peer, images []*testregistry.Image) {
	t.Helper()
	holder = c.Add(nodetest.Replicas(1), nodetest.MaxSize(1<<40)) // so large that it ranks first for everything
	full = c.Add(nodetest.Replicas(1), nodetest.MaxSize(fiveImages))
	time.Sleep(time.Minute)
	for _, tag := range []string{"a", "b", "c", "d", "e"} {
		images = append(images, push(c, tag, layerSize))
		holder.Prefetch(tag, "")
		_, err := full.Pull(tag, "")
		require.NoError(t, err)
	}
	return full, holder, images
}

func storedOf(p *nodetest.Peer, images []*testregistry.Image) (stored []bool) {
	for _, image := range images {
		stored = append(stored, p.Stores(image))
	}
	return stored
}

func unlistedAllocation(size int64) gc.Allocation {
	return gc.Allocation{Item: record.Item{Digest: digest.FromString("new"), Size: size}, Registry: nodetest.Registry}
}

func TestAFullCacheMakesRoomBeforeAPullNeedsIt(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		full, holder, images := fillWithSurplus(t, c)
		time.Sleep(10 * time.Second)
		require.NotContains(t, storedOf(full, images), false, "evicted in the middle of a rollout")

		for range 10 {
			time.Sleep(time.Minute)
			require.Equal(t, []bool{false, true, true, true, true}, storedOf(full, images))
			require.NotContains(t, storedOf(holder, images), false)
		}
		start := time.Now()
		sparse, err := full.Collector.Allocate(t.Context(), unlistedAllocation(layerSize))
		require.NoError(t, err)
		sparse.Close()
		assert.Zero(t, time.Since(start), "the allocation asked another peer")
	})
}

func TestBackgroundEvictionKeepsAReplicaThatItsHolderDoesNotConfirm(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		full, holder, images := fillWithSurplus(t, c)
		holder.Disk.Hang()
		time.Sleep(3 * time.Minute)
		assert.NotContains(t, storedOf(full, images), false)

		holder.Disk.Recover()
		c.Await("room is made", func() bool { return slices.Contains(storedOf(full, images), false) })
	})
}

func TestBackgroundEvictionKeepsWantedReplicas(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(2, nodetest.Replicas(2), nodetest.MaxSize(fiveImages))
		var images []*testregistry.Image
		for _, tag := range []string{"a", "b", "c", "d", "e"} {
			images = append(images, push(c, tag, layerSize))
			peers[0].Prefetch(tag, "")
		}
		for range 12 {
			time.Sleep(time.Minute)
			for _, p := range peers {
				require.Greater(t, p.Blobs.Used(), p.Collector.Limit()/10*9)
				require.NotContains(t, storedOf(p, images), false)
			}
		}
	})
}

func TestBackgroundEvictionGivesADownloadTimeToResume(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(nodetest.MaxSize(fiveImages))
		const size = 5*layerSize + layerSize/4
		sparse, err := p.Collector.Allocate(t.Context(), unlistedAllocation(size))
		require.NoError(t, err)
		for index := range int64(size / store.ChunkSize) {
			require.NoError(t, sparse.WriteChunk(index, make([]byte, store.ChunkSize)))
		}
		sparse.Close()

		time.Sleep(9 * time.Minute)
		assert.Equal(t, store.Footprint(size), p.Blobs.Used())
		time.Sleep(2 * time.Minute)
		assert.Zero(t, p.Blobs.Used())
	})
}
