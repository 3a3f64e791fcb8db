package gc_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

func TestARolloutIntoFullCachesTakesOneCopyFromUpstream(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		const unit = 512 << 10
		peers := c.AddPeers(6, nodetest.MaxSize(32*unit))
		pull := func(p *nodetest.Peer, path string) {
			_, err := p.Client(path, "").Pull(t.Context(), "v1")
			assert.NoError(t, err)
		}
		for i := range 34 {
			path := fmt.Sprint("old", i)
			c.Upstream.Push(path, "v1", testregistry.NewImage(testregistry.Spec{Seed: i + 1, Layers: []int64{2 * unit}}))
			pull(peers[i%len(peers)], path)
			time.Sleep(150 * time.Millisecond)
		}
		time.Sleep(20 * time.Second)
		c.UpstreamHost.SetLink(memnet.Link{Bandwidth: 8 * unit})
		for i, layers := range [][]int64{{2 * unit, 2 * unit, 2 * unit}, {8 * unit}, {8 * unit, 4 * unit}, {4 * unit, 4 * unit, 4 * unit, 4 * unit}} {
			path := fmt.Sprint("new", i)
			image := c.Upstream.Push(path, "v1", testregistry.NewImage(testregistry.Spec{Seed: 500 + i, Layers: layers}))
			c.Upstream.ResetCounts()
			var pulling sync.WaitGroup
			for _, p := range peers {
				pulling.Go(func() { pull(p, path) })
			}
			pulling.Wait()
			time.Sleep(12 * time.Second)
			assert.LessOrEqual(t, float64(c.Upstream.Counts().BlobBytes), 1.05*float64(image.Size), path)
			holders := 0
			for _, p := range peers {
				if p.Stores(image) {
					holders++
				}
			}
			require.Positive(t, holders, path)
		}
	})
}
