package node_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
)

func TestARestartOfTheWholeMeshMakesNoCopies(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 6, func(cfg *node.Config) { cfg.Durable = cfg.Name == "n1" || cfg.Name == "n5" })
		var images []*testregistry.Image
		for i := range 12 {
			name := fmt.Sprintf("app%d:v1", i)
			puller := c.peers[i%len(c.peers)]
			images = append(images, c.push(name, spec{Seed: i, Layers: []int64{100}, Platforms: []string{"linux/amd64", "linux/s390x"}}))
			puller.pull(name, images[i])
			// A peer that has met nobody does not count the content of other platforms, and changes its status when it does.
			if i >= len(c.peers) {
				require.NoError(t, puller.pullPlatform(name, "linux/s390x"))
			}
		}
		stored := func() (copies int) {
			for _, p := range c.peers {
				for _, image := range images {
					if p.stores(image.Blobs[0].Digest) {
						copies++
					}
				}
			}
			return copies
		}
		time.Sleep(5 * time.Second)
		before := stored()
		require.GreaterOrEqual(t, before, 3*len(images))

		for _, p := range c.peers {
			p.stop()
			time.Sleep(time.Second)
		}
		require.Equal(t, before, stored(), "after the peers have stopped in turn")
		for _, p := range c.peers {
			p.start()
			time.Sleep(4 * time.Second)
		}
		c.awaitFormed()
		time.Sleep(5 * time.Second)
		assert.Equal(t, before, stored(), "after they have started in turn")
	})
}
