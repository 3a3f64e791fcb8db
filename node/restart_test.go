package node_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

func TestARestartOfTheWholeMeshMakesNoCopies(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 6)
		var images []*testregistry.Image
		for i := range 10 {
			name := fmt.Sprintf("app%d:v1", i)
			images = append(images, c.push(name, spec{Seed: i, Layers: []int64{100}}))
			c.peers[i%len(c.peers)].pull(name, images[i])
		}
		stored := func() (copies int) {
			for _, p := range c.peers {
				for _, image := range images {
					if p.stores(image.Largest.Digest) {
						copies++
					}
				}
			}
			return copies
		}
		c.await("every image has three replicas", func() bool { return stored() == 30 })
		time.Sleep(2 * time.Second)

		for _, p := range c.peers {
			p.stop()
			time.Sleep(time.Second)
		}
		assert.Equal(t, 30, stored(), "after the peers have stopped in turn")
		before := stored()
		for _, p := range c.peers {
			p.start()
			time.Sleep(5 * time.Second)
		}
		c.awaitFormed()
		time.Sleep(10 * time.Second)
		assert.Equal(t, before, stored(), "after they have started in turn")
	})
}
