package replica_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// withReplacedNodes returns the update that a record would have had from nodes that ran the image and are gone.
func withReplacedNodes(root record.Item, count int) record.Entry {
	update := &record.Image{Root: root}
	for i := range count {
		status := record.ReplicaStatus{Peer: fmt.Sprint("gone-", i), Updated: record.TimestampOf(time.Now()), Present: true, Platforms: nodetest.Platform}
		update.Replicas = append(update.Replicas, status)
	}
	return record.Entry{Repo: nodetest.Repo, Image: update}
}

func TestStatusesOfReplacedNodesDoNotPileUp(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(3)
		image := c.Push("v1", nodetest.NewImage(1))
		peers[0].Prefetch("v1", "")
		c.Await("all hold it", func() bool { return len(c.Holders(image)) == 3 })
		stale := withReplacedNodes(nodetest.Root(image), 200)
		for range 2 { // the second time, a peer that was down brings them back
			peers[1].Records.Write(stale)
			time.Sleep(5 * time.Second)
			for _, p := range peers {
				assert.Len(t, p.Records.Image(nodetest.ID(image)).Replicas, 3+16)
				assert.Equal(t, 3, p.State(image).Plan.Copies)
			}
		}
	})
}

func TestNoStatusIsTrimmedWhileAReleasedPeerWouldSendItBack(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		c.Add(func(o *nodetest.Options) { o.Capabilities &^= capability.SampledRecords })
		image := c.Push("v1", nodetest.NewImage(1))
		p.Prefetch("v1", "")
		p.Records.Write(withReplacedNodes(nodetest.Root(image), 200))
		time.Sleep(5 * time.Second)
		assert.Nil(t, p.Records.Image(nodetest.ID(image)).Trim)
	})
}
