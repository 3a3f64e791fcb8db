package health_test

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

func shardsOf(t *testing.T, p *nodetest.Peer, query string) []api.Shard {
	t.Helper()
	reply, status := nodetest.Get[api.Shards](t, p.StatusPort, "/status/shards"+query)
	require.Equal(t, http.StatusOK, status)
	return reply.Shards
}

func TestEachShardOwnerReportsWhatACensusFinds(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(7)
		for seed := range 2 {
			c.Push("v1", nodetest.NewImage(seed, nodetest.Platform, "linux/arm64"))
			peers[0].Prefetch("v1", "")
		}
		peers[0].Pin("v1", 4)
		time.Sleep(30 * time.Second)
		want := listImages(t, peers[0]).Images
		require.Len(t, want, 2)
		for i := range want {
			want[i].HolderCount = len(want[i].Holders)
		}

		owners := rank.First(nodetest.Repo, peers[0].Mesh.View().Live, api.ShardOwners)
		versions := map[string]bool{}
		for _, p := range peers {
			listed := shardsOf(t, p, "")
			if !p.Records.OwnsShard(nodetest.Repo) {
				assert.NotContains(t, owners, p.Name)
				assert.Empty(t, listed)
				continue
			}
			require.Len(t, listed, 1)
			assert.Equal(t, p.Name, owners[listed[0].Rank])
			assert.Empty(t, listed[0].Images)
			versions[listed[0].Version] = true
			listed[0].Images = want
			assert.Equal(t, listed, shardsOf(t, p, "?repository=other&repository="+nodetest.Repo))
			assert.Empty(t, shardsOf(t, p, "?repository=other"))
		}
		assert.Len(t, versions, 1)
	})
}

func TestAShardsVersionChangesWhenItsLastHolderIsLost(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(2, nodetest.Replicas(1))
		c.Push("v1", nodetest.NewImage(1))
		peers[1].Prefetch("v1", "")
		before := shardsOf(t, peers[0], "")[0].Version
		c.Network.Isolate(peers[1].Host)
		c.Await("the version changes", func() bool { return shardsOf(t, peers[0], "")[0].Version != before })
		images := shardsOf(t, peers[0], "?repository="+nodetest.Repo)[0].Images
		require.Len(t, images, 1)
		assert.Zero(t, images[0].Replicas())
	})
}

func TestListingOneImageAsksOnlyItsShardOwnersAndHolders(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(10)
		image := c.Push("v1", nodetest.NewImage(1))
		peers[1].Prefetch("v1", "")
		time.Sleep(5 * time.Second)
		want := listImages(t, peers[0]).Images
		holders := c.Holders(image)
		for _, p := range peers[1:] {
			if !p.Records.OwnsShard(nodetest.Repo) && !slices.Contains(holders, p) {
				c.Network.Isolate(p.Host)
			}
		}
		listed, _ := nodetest.Get[api.Images](t, peers[0].StatusPort, "/status/images?image="+nodetest.Repo+":v1")
		assert.Equal(t, api.Images{Images: want}, listed)
		assert.NotEmpty(t, listImages(t, peers[0]).Silent, "a census asks them")

		_, status := nodetest.Get[api.Images](t, peers[0].StatusPort, "/status/images?image=NOT::A::NAME")
		assert.Equal(t, http.StatusBadRequest, status)
	})
}
