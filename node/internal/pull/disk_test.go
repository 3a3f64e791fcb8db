package pull_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

func TestAFrozenDiskInTheMiddleOfAnEvictionDoesNotDelayAPullOfAStoredImage(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(func(o *nodetest.Options) { o.Policy.Expiry = time.Minute })
		expiring := c.Push("old", nodetest.NewImage(1))
		c.Push("v1", nodetest.NewImage(2))
		p.Prefetch("old", "")
		p.Prefetch("v1", "")
		p.Pin("v1", 0)

		p.Disk.Freeze()
		time.Sleep(30 * time.Second)
		c.Await("the eviction has begun", func() bool { return !p.Stores(expiring) })
		start := time.Now()
		_, err := p.Pull("v1", "")
		require.NoError(t, err)
		assert.Less(t, time.Since(start), 100*time.Millisecond)
	})
}
