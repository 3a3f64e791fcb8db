package replication_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

// prefetchTags gives the peer so many images of one repository, and waits for their replicas.
func prefetchTags(t *testing.T, c *nodetest.Cluster, p *nodetest.Peer, tags int) (images []*testregistry.Image) {
	t.Helper()
	for i := range tags {
		tag := fmt.Sprint("v", i)
		images = append(images, c.Push(tag, nodetest.NewImage(i)))
		_, _, err := p.Backend.Prefetch(t.Context(), nodetest.Tagged(tag), oci.Credential{}, false)
		require.NoError(t, err)
	}
	time.Sleep(3 * time.Second)
	return images
}

func TestAPinOrAnotherPeerReviewsOnlyTheImagesThatItTouches(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(nodetest.Replicas(1))
		prefetchTags(t, c, p, 10)
		reviewsFor := func(change func()) uint64 {
			before := p.Replicator.Reviews()
			change()
			time.Sleep(3 * time.Second)
			return p.Replicator.Reviews() - before
		}
		assert.EqualValues(t, 1, reviewsFor(func() { p.Pin("v3", 1) }))

		// So small a peer does not rank first.
		assert.Zero(t, reviewsFor(func() { c.Add(nodetest.Replicas(1), nodetest.MaxSize(tooSmall)) }))
		assert.Zero(t, reviewsFor(func() { c.Restart(c.Peers[1]) }))
		assert.GreaterOrEqual(t, reviewsFor(func() { c.Add(nodetest.Replicas(1), nodetest.MaxSize(1<<40)) }), uint64(10))
	})
}

func TestALargeRepositorySpreadsOnceEveryPeerPlacesItInGroups(t *testing.T) {
	peersUsed := func(capabilities func(*nodetest.Options)) (used int) {
		nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
			peers := c.AddPeers(5, nodetest.Replicas(2))
			c.Add(nodetest.Replicas(2), capabilities)
			holders := map[string]bool{}
			for _, image := range prefetchTags(t, c, peers[0], 80) {
				require.Len(t, c.Holders(image), 2)
				for _, holder := range c.Holders(image) {
					holders[holder.Name] = true
				}
			}
			used = len(holders)
		})
		return used
	}
	assert.Equal(t, 2, peersUsed(func(o *nodetest.Options) { o.Capabilities &^= capability.RepositoryGroups }))
	assert.GreaterOrEqual(t, peersUsed(func(*nodetest.Options) {}), 4)
}
