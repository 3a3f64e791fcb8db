package resolve_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/resolve"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/endpoint"
)

// resolveTag resolves v1 for an anonymous caller, and returns how long that took.
func resolveTag(t *testing.T, p *nodetest.Peer) (resolve.Content, time.Duration) {
	t.Helper()
	start := time.Now()
	content, err := p.Resolver.Manifest(t.Context(), endpoint.Caller{}, nodetest.Tagged("v1"))
	require.NoError(t, err)
	content.Done()
	return content, time.Since(start)
}

// withCachedTag returns a peer that has a replica of v1.
func withCachedTag(c *nodetest.Cluster, adjust ...func(*nodetest.Options)) (*nodetest.Peer, *testregistry.Image) {
	p := c.Add(adjust...)
	image := c.Push("v1", nodetest.NewImage(1))
	p.Prefetch("v1", "")
	return p, image
}

func TestAResponseThatArrivesAfterTheCallerHasFallenBackStillGetsTheNewImageCompleted(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		// The image is private, so that only the credential of the caller who has left can complete it.
		const alice = "alice:secret"
		p := c.Add()
		older := c.Push("v1", nodetest.NewImage(1))
		c.Upstream.Restrict(nodetest.Path, alice)
		p.Prefetch("v1", alice)
		newer := c.Push("v1", nodetest.NewImage(2))
		c.Upstream.Fail(testregistry.Hang)
		content, err := p.Resolver.Manifest(t.Context(), endpoint.Caller{Credential: nodetest.Credential(alice)}, nodetest.Tagged("v1"))
		require.NoError(t, err)
		require.Equal(t, older.Digest, content.Item.Digest)

		c.Upstream.Fail(testregistry.Healthy)
		c.Await("the new image is complete", func() bool { return len(c.Holders(newer)) == 1 })
		c.Await("it is no longer protected from eviction", func() bool { return !p.Replicas.InUse(nodetest.ID(newer)) })
	})
}

func TestAPullThatTheMeshCanAnswerWaitsTwoSecondsAndTheNextOneMuchLess(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p, _ := withCachedTag(c)
		c.Upstream.Fail(testregistry.Hang)
		content, waited := resolveTag(t, p)
		assert.False(t, content.ByUpstream)
		assert.Equal(t, 2*time.Second, waited.Round(100*time.Millisecond))
		_, waited = resolveTag(t, p)
		assert.Equal(t, 200*time.Millisecond, waited.Round(100*time.Millisecond))
	})
}

func TestAPullThatTheMeshCannotAnswerWaitsForASlowRegistryUnlessItHasOtherSources(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1))
		c.Upstream.Fail(testregistry.Hang)
		time.AfterFunc(8*time.Second, func() { c.Upstream.Fail(testregistry.Healthy) })

		start := time.Now()
		_, err := p.Resolver.Manifest(t.Context(), endpoint.Caller{Patience: 3 * time.Second}, nodetest.Tagged("v1"))
		assert.Equal(t, http.StatusServiceUnavailable, oci.StatusOf(err))
		assert.Equal(t, 3*time.Second, time.Since(start).Round(100*time.Millisecond))

		content, _ := resolveTag(t, p)
		assert.Equal(t, image.Digest, content.Item.Digest)
	})
}

func TestInAnOutageATagStandsForItsNewestCompleteImage(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p, complete := withCachedTag(c)
		incomplete := nodetest.NewImage(2)
		c.Push("v1", testregistry.ImageOf(incomplete.Manifests))
		content, _ := resolveTag(t, p)
		require.Equal(t, incomplete.Digest, content.Item.Digest)

		c.Upstream.Fail(testregistry.Down)
		content, _ = resolveTag(t, p)
		assert.Equal(t, complete.Digest, content.Item.Digest)
	})
}

func TestUpstreamIsNotAskedAboutATagWithinItsTTL(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p, older := withCachedTag(c, func(o *nodetest.Options) { o.TagTTL = 10 * time.Second })
		newer := c.Push("v1", nodetest.NewImage(2))
		c.Upstream.ResetCounts()
		content, _ := resolveTag(t, p)
		assert.Equal(t, older.Digest, content.Item.Digest)
		assert.True(t, content.Current)
		assert.Zero(t, c.Upstream.Counts().Requests)

		time.Sleep(10 * time.Second)
		content, _ = resolveTag(t, p)
		assert.Equal(t, newer.Digest, content.Item.Digest)
	})
}

func TestADeletedImageIsServedAndMarkedButOneThatUpstreamBlocksIsRefused(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p, image := withCachedTag(c)
		c.Upstream.DeleteImage(nodetest.Path, image)
		resolveTag(t, p)
		assert.True(t, p.State(image).Image.GoneUpstream())
		c.Push("v1", image)
		resolveTag(t, p)
		assert.False(t, p.State(image).Image.GoneUpstream())

		c.Upstream.Fail(http.StatusUnavailableForLegalReasons)
		_, err := p.Resolver.Manifest(t.Context(), endpoint.Caller{}, nodetest.Tagged("v1"))
		assert.Equal(t, http.StatusUnavailableForLegalReasons, oci.StatusOf(err))
	})
}

func TestInAnOutageAPrivateImageLooksLikeNoImageToACallerWithoutAGrant(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1))
		c.Upstream.Restrict(nodetest.Path, "alice:secret")
		p.Prefetch("v1", "alice:secret")
		c.Upstream.Fail(http.StatusBadGateway)

		_, cachedErr := p.Resolver.Blob(t.Context(), endpoint.Caller{}, nodetest.Repository(), image.Largest.Digest)
		require.Error(t, cachedErr)
		_, unknownErr := p.Resolver.Blob(t.Context(), endpoint.Caller{}, nodetest.Repository(), digest.FromString("unknown"))
		assert.Equal(t, oci.StatusOf(unknownErr), oci.StatusOf(cachedErr))
		_, err := p.Resolver.Manifest(t.Context(), endpoint.Caller{}, nodetest.Tagged("v1"))
		require.Error(t, err)

		granted := endpoint.Caller{Credential: nodetest.Credential("alice:secret")}
		_, err = p.Resolver.Blob(t.Context(), granted, nodetest.Repository(), image.Largest.Digest)
		assert.NoError(t, err)
	})
}

func TestARecordedListOfTagsIsServedOnlyToItsCredentialAndOnlyUntilThatIsRejected(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		c.Push("v1", nodetest.NewImage(1))
		c.Upstream.Restrict(nodetest.Path, "alice:secret")
		tagsFor := func(credential string, fault testregistry.Fault) []string {
			c.Upstream.Fail(fault)
			tags, _ := p.Resolver.Tags(t.Context(), endpoint.Caller{Credential: nodetest.Credential(credential)}, nodetest.Repository())
			return tags
		}
		require.Equal(t, []string{"v1"}, tagsFor("alice:secret", testregistry.Healthy))
		assert.Equal(t, []string{"v1"}, tagsFor("alice:secret", testregistry.Down))
		assert.Empty(t, tagsFor("", testregistry.Down))
		assert.Empty(t, tagsFor("alice:secret", http.StatusForbidden))
		assert.Empty(t, tagsFor("alice:secret", testregistry.Down))
	})
}
