package download_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/download"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replication"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

func TestPastTheLimitOfDownloadsAPullIsPassedThroughAndNoFullDiskIsReported(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		const limit = 256
		p := c.Add()
		credentials := registries.AnonymousOnly()
		ensure := func(blob testregistry.Blob) error {
			item := record.Item{Digest: blob.Digest, Size: blob.Size}
			return p.Fetcher.Ensure(t.Context(), p.Fetcher.NewRequest(nodetest.Repository(), nil, item, credentials))
		}
		slow := c.Push("", testregistry.NewImage(testregistry.Spec{Layers: slices.Repeat([]int64{64}, limit)}))
		for _, layer := range slow.Blobs[:limit] {
			c.Upstream.Hold(layer.Digest, 0)
			go func() { _ = ensure(layer) }() // it is cancelled when the test ends
		}
		c.Await("the limit is reached", func() bool { return p.Fetcher.Downloads() == limit })

		image := c.Push("v1", nodetest.NewImage(1))
		err := ensure(image.Largest)
		require.ErrorIs(t, err, download.ErrTooManyDownloads)
		assert.NotErrorIs(t, err, store.ErrNoRoom)

		pulled, err := p.Pull("v1", "")
		require.NoError(t, err)
		assert.Equal(t, image.Digest, pulled)
		assert.False(t, p.Stores(image))

		c.Await("replication has tried", func() bool { return len(p.Replicator.Findings(0)) > 0 })
		finding := p.Replicator.Findings(0)[0]
		assert.Equal(t, replication.Incomplete, finding.Condition)
		assert.ErrorIs(t, finding.Cause, download.ErrTooManyDownloads)
	})
}
