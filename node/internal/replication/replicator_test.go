package replication_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replication"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// tooSmall is a quota in which no image fits.
const tooSmall = 1

func conditions(p *nodetest.Peer) (all []replication.Condition) {
	for _, finding := range p.Replicator.Findings(0) {
		all = append(all, finding.Condition)
	}
	return all
}

func awaitCondition(c *nodetest.Cluster, p *nodetest.Peer, want replication.Condition) {
	c.Await(fmt.Sprint("the image has condition ", want), func() bool { return slices.Contains(conditions(p), want) })
}

func TestADrainDoesNotFinishOnTheStrengthOfAnotherDrainingPeersReplica(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		holders := c.AddPeers(2, nodetest.Replicas(1))
		c.Add(nodetest.Replicas(1), nodetest.MaxSize(tooSmall))
		image := c.Push("v1", nodetest.NewImage(1))
		for _, p := range holders {
			_, err := p.Pull("v1", "")
			require.NoError(t, err)
			p.Availability.SetDraining(true)
		}
		time.Sleep(5 * time.Second)
		require.Len(t, c.Holders(image), 2)
		for _, p := range holders {
			assert.Equal(t, 1, p.Replicator.Dependents(), p.Name)
		}

		staying := c.Add(nodetest.Replicas(1))
		c.Await("both drains finish", func() bool { return holders[0].Replicator.Dependents()+holders[1].Replicator.Dependents() == 0 })
		assert.True(t, staying.Stores(image))
	})
}

func TestAVanishedReplicaIsReplacedOnlyAfterTheRepairDelayAndWithoutUpstream(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(4, func(o *nodetest.Options) { o.Policy.RepairDelay = 30 * time.Second })
		image := c.Push("v1", nodetest.NewImage(1))
		peers[0].Prefetch("v1", "")
		holders := c.Holders(image)
		require.Len(t, holders, 3)
		c.Upstream.Fail(testregistry.Down)

		c.Network.Isolate(holders[2].Host)
		c.Await("the holder has vanished", func() bool { return !holders[0].Mesh.View().Member(holders[2].Name).Live() })
		time.Sleep(20 * time.Second)
		assert.Len(t, c.Holders(image), 3)
		time.Sleep(15 * time.Second)
		assert.Len(t, c.Holders(image), 4)
	})
}

func TestAnImageThatDoesNotFitHereIsPrefetchedByAPeerWithRoom(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		small := c.Add(nodetest.MaxSize(1 << 20))
		large := c.Add()
		image := c.Push("v1", testregistry.NewImage(testregistry.Spec{Layers: []int64{1 << 20}}))
		_, _, err := small.Backend.Prefetch(t.Context(), nodetest.Tagged("v1"), oci.Credential{}, false)
		require.NoError(t, err)
		assert.True(t, large.Stores(image))
	})
}

func TestABusyPeerIsOfferedAReplicaAgainAndIsNotTakenForUnable(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(2)
		time.Sleep(time.Minute) // a peer that has just joined is forgiven any failure
		var offers atomic.Int64
		mesh.Handle(peers[1].Mesh, mesh.Method[cbor.RawMessage, struct{}]{Name: "copy.offer"},
			func(context.Context, mesh.Member, cbor.RawMessage) (struct{}, error) {
				offers.Add(1)
				return struct{}{}, mesh.ErrBusy
			})
		c.Push("v1", nodetest.NewImage(1))
		_, err := peers[0].Pull("v1", "")
		require.NoError(t, err)
		for range 4 {
			before := offers.Load()
			time.Sleep(15 * time.Second)
			assert.Greater(t, offers.Load(), before)
			assert.NotContains(t, conditions(peers[0]), replication.NoRoom)
		}
	})
}

func TestAnImageIsReportedAsWithoutRoomAndThenAsLost(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		holder := c.Add()
		full := c.Add(nodetest.MaxSize(tooSmall))
		c.Push("v1", nodetest.NewImage(1))
		holder.Prefetch("v1", "")
		awaitCondition(c, holder, replication.NoRoom)
		c.Network.Isolate(holder.Host)
		awaitCondition(c, full, replication.Lost)
	})
}

func TestAPlatformThatUpstreamCannotSupplyKeepsNeitherTheOthersNorLaterTriesFromBeingFetched(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		platforms := []string{"linux/amd64", "linux/arm64"}
		p := c.Add(func(o *nodetest.Options) { o.Policy.Platforms = platforms })
		image := c.Push("v1", nodetest.NewImage(1, platforms...))
		wrong := testregistry.NewBlob("", make([]byte, image.Blobs[0].Size))
		wrong.Digest = image.Blobs[0].Digest
		c.Push("v1", testregistry.ImageOf(image.Manifests, wrong)) // replaces the layer for linux/amd64
		_, _, err := p.Backend.Prefetch(t.Context(), nodetest.Tagged("v1"), oci.Credential{}, false)
		require.ErrorContains(t, err, "linux/amd64")
		assert.Equal(t, "linux/arm64", p.State(image).Own.Platforms)
		awaitCondition(c, p, replication.Incomplete)

		c.Push("v1", image)
		c.Await("the image is complete", func() bool { return p.State(image).Complete && conditions(p) == nil })
	})
}

func TestAPlatformThatTheRegistryLacksIsLeftOutAndReported(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		platforms := []string{"linux/amd64", "linux/arm64"}
		p := c.Add(func(o *nodetest.Options) { o.Policy.Platforms = platforms })
		image := nodetest.NewImage(1, platforms...)
		c.Push("v1", testregistry.ImageOf([]testregistry.Blob{image.Manifests[0], image.Top()}, image.Blobs...))
		p.Prefetch("v1", "")
		assert.Empty(t, conditions(p))
		assert.Equal(t, map[record.ImageID][]string{nodetest.ID(image): {"linux/arm64"}}, p.Replicator.MissingPlatforms())

		c.Push("v1", image)
		p.Prefetch("v1", "")
		assert.True(t, p.Stores(image), "a prefetch asks again")
	})
}

func TestAnImageDoesNotExpireTheMomentThatItIsUnpinned(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add(func(o *nodetest.Options) { o.Policy.Expiry = 16 * time.Second })
		image := c.Push("v1", nodetest.NewImage(1))
		p.Prefetch("v1", "")
		p.Pin("v1", 0)
		time.Sleep(30 * time.Second)
		_, err := p.Pins.Replace(t.Context(), api.PinSet{Owner: "test"})
		require.NoError(t, err)
		time.Sleep(10 * time.Second)
		assert.True(t, p.Stores(image))
		time.Sleep(10 * time.Second)
		assert.False(t, p.Stores(image))
	})
}
