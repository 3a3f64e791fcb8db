package replica_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
)

func TestAPeerOfANewPlatformLeavesAnImageServableAndRepairableForTheOthers(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1, nodetest.Platform, "linux/arm64"))
		p.Prefetch("v1", "")
		c.Upstream.Fail(testregistry.Down)
		c.Add(func(o *nodetest.Options) { o.Platform = "linux/arm64" })

		assert.Equal(t, []string{nodetest.Platform, "linux/arm64"}, p.Assessor.KeptPlatforms())
		state := p.State(image)
		assert.False(t, state.AllPlatforms)
		assert.True(t, state.OwnCounts)
		assert.True(t, p.Assessor.Servable(state.Image))
	})
}

func TestAVanishedPeersPlatformIsStillKeptButItsReplicaDoesNotCount(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(nodetest.Replicas(1))
		other := c.Add(nodetest.Replicas(1), func(o *nodetest.Options) { o.Platform = "linux/arm64" })
		image := c.Push("v1", nodetest.NewImage(1, nodetest.Platform, "linux/arm64"))
		other.Prefetch("v1", "")
		require.Equal(t, []string{other.Name}, p.Assessor.OtherHolders(p.State(image).Image))

		c.Network.Isolate(other.Host)
		c.Await("the holder has vanished", func() bool { return !p.Mesh.View().Member(other.Name).Live() })
		state := p.State(image)
		assert.Contains(t, p.Assessor.KeptPlatforms(), "linux/arm64")
		assert.Empty(t, p.Assessor.OtherHolders(state.Image))
		assert.False(t, p.Assessor.Servable(state.Image))
		assert.Zero(t, state.Plan.Copies)
	})
}

func TestAPinOverridesBothExpiryAndEviction(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		now := record.TimestampOf(time.Now())
		root := nodetest.Root(nodetest.NewImage(1))
		expired := &record.Image{Root: root, LastUsed: record.TimestampOf(time.Now().Add(-721 * time.Hour))}
		evicted := &record.Image{Root: root, LastUsed: now, EvictedAt: now + 1}
		assert.False(t, p.Assessor.Unwanted(nodetest.Repo, &record.Image{Root: root, LastUsed: now}))
		assert.True(t, p.Assessor.Unwanted(nodetest.Repo, expired))
		assert.True(t, p.Assessor.Unwanted(nodetest.Repo, evicted))

		c.Push("v1", nodetest.NewImage(1))
		p.Prefetch("v1", "")
		p.Pin("v1", 0)
		assert.False(t, p.Assessor.Unwanted(nodetest.Repo, expired))
		assert.False(t, p.Assessor.Unwanted(nodetest.Repo, evicted))
	})
}

func TestAMovedTagChangesEveryImageInItsHistoryAndAPinSetNoneByItself(t *testing.T) {
	changes := replica.NewChanges()
	newer := nodetest.ID(nodetest.NewImage(2))
	older := nodetest.ID(nodetest.NewImage(1))
	tag := &record.Tag{History: []record.Move{{Digest: newer.Digest}, {Digest: older.Digest}}}
	changes.AddEntry(record.Entry{Repo: nodetest.Repo, Tag: tag})
	assert.Len(t, changes.Added(), 1)
	assert.Equal(t, replica.Changed{Images: map[record.ImageID]struct{}{newer: {}, older: {}}}, changes.Take())

	changes.AddEntry(record.Entry{Pins: &record.PinSet{}})
	assert.Equal(t, replica.Changed{Images: map[record.ImageID]struct{}{}, Pins: true}, changes.Take())
}
