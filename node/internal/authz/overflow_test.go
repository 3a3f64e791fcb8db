package authz_test

import (
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

// dailyGrants is how many new credentials a record takes in a day.
const dailyGrants = 32

// addGrants puts n new grants in the record. They skip the slow hash, which real credentials would cost.
func addGrants(t *testing.T, p *nodetest.Peer, n int) {
	grants := &record.Grants{}
	now := record.TimestampOf(time.Now())
	for i := range n {
		grants.All = append(grants.All, record.Grant{CredentialHash: "made up " + strconv.Itoa(int(now)+i), Updated: now})
	}
	p.Records.Publish(t.Context(), record.Entry{Repo: nodetest.Repo, Grants: grants})
}

func inRecord(p *nodetest.Peer, credential string) bool {
	repo := nodetest.Repository()
	hash := p.Registries.GrantHash(repo, p.Registries.Credentials(repo, nodetest.Credential(credential))[0])
	return p.Records.Grants(nodetest.Repo).Of(hash).Updated != 0
}

// crowded returns peers in rendezvous order, with a private image whose record has had all its new grants for the day.
func crowded(t *testing.T, c *nodetest.Cluster, peers int, adjust ...func(*nodetest.Options)) []*nodetest.Peer {
	added := c.AddPeers(peers, adjust...)
	order := rank.Order(nodetest.Repo, added[0].Mesh.View().Live)
	slices.SortFunc(added, func(a, b *nodetest.Peer) int { return slices.Index(order, a.Name) - slices.Index(order, b.Name) })
	c.Push("v1", nodetest.NewImage(1))
	c.Upstream.Restrict(nodetest.Path, alice, bob)
	added[0].Prefetch("v1", bob)
	addGrants(t, added[0], dailyGrants)
	return added
}

func TestABurstOfTokensLeavesTheRecordSmallAndEachTokenItsGrant(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(4)
		image := &record.Image{Root: nodetest.Root(nodetest.NewImage(1))}
		addGrants(t, peers[0], dailyGrants-1)
		token := func(p *nodetest.Peer) []registries.Credential {
			return p.Registries.Credentials(nodetest.Repository(), nodetest.Credential("node:"+p.Name))
		}
		var accepting sync.WaitGroup
		for _, p := range peers {
			accepting.Go(func() { p.Authorizer.RecordAcceptance(t.Context(), nodetest.Tagged("v1"), image, token(p)[0]) })
		}
		accepting.Wait()
		for _, p := range peers {
			assert.Len(t, p.Records.Grants(nodetest.Repo).All, dailyGrants)
			assert.True(t, p.Authorizer.MayRead(nodetest.Repository(), image, registries.InOutage(token(p))))
		}
	})
}

func TestAnOverflowGrantHoldsOnEveryPeerUntilAnyPeerSeesItRejected(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := crowded(t, c, 6)
		first, other := peers[5], peers[4]
		first.Prefetch("v1", alice)
		first.Prefetch("v1", alice)
		require.False(t, inRecord(peers[0], alice))

		c.Upstream.Fail(testregistry.Hang)
		_, err := other.Pull("v1", alice)
		assert.NoError(t, err)
		c.Upstream.Fail(testregistry.Down)
		_, err = peers[3].Pull("v1", alice)
		assert.NoError(t, err)
		_, err = other.Pull("v1", "alice:guess")
		assert.Error(t, err)

		c.Upstream.Fail(testregistry.Healthy)
		c.Upstream.Restrict(nodetest.Path, bob)
		_, err = other.Pull("v1", alice)
		require.Error(t, err)
		time.Sleep(time.Second)
		addGrants(t, peers[0], 1024)
		require.False(t, inRecord(peers[0], alice), "the record has dropped the revocation")
		c.Upstream.Fail(testregistry.Down)
		_, err = first.Pull("v1", alice)
		assert.Error(t, err)
	})
}

func TestACredentialEntersACrowdedRecordOnceASecondPeerUsesIt(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := crowded(t, c, 5)
		peers[4].Prefetch("v1", alice)
		require.False(t, inRecord(peers[1], alice))
		peers[3].Prefetch("v1", alice)
		assert.True(t, inRecord(peers[1], alice))
	})
}

func TestEveryGrantEntersTheRecordWhileAPeerCannotFindOthers(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		released := c.Add(func(o *nodetest.Options) { o.Capabilities &^= capability.OverflowGrants })
		crowded(t, c, 2)[0].Prefetch("v1", alice)
		c.Upstream.Fail(testregistry.Down)
		_, err := released.Pull("v1", alice)
		assert.NoError(t, err)
	})
}
