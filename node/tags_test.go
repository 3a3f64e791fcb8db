package node_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
)

func TestAMovedTagIsCurrentAndNeverGoesBackInAnOutage(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 7)
		for i, fault := range []testregistry.Fault{testregistry.Down, testregistry.Hang, 500, 401, 403, 404, 429} {
			c.up.Fail(testregistry.Healthy)
			stale := c.peers[i%6+1]
			stale.pull("latest", c.push("latest", spec{Seed: 100 + i}))
			moved := c.push("latest", spec{Seed: 200 + i})
			c.peers[0].pull("latest", moved)
			c.awaitReplicas(moved, 3)
			c.up.Fail(fault)
			stale.pull("latest", moved)
			if fault == testregistry.Hang {
				// The abandoned request gets its response when upstream returns, which closes the breaker.
				c.up.Fail(testregistry.Healthy)
				c.await("the breaker closes", func() bool { _, failing := stale.problem("UpstreamFailing"); return !failing })
			}
		}
	})
}

func TestATagRolledBackUpstreamIsFollowed(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 3)
		first, second := testregistry.NewImage(spec{Seed: 1}), testregistry.NewImage(spec{Seed: 2})
		for i, image := range []*testregistry.Image{first, second, first} {
			c.peers[i].pull("prod", c.up.Push("team/app", "prod", image))
			c.awaitReplicas(image, 3)
		}
		c.up.Close()
		pullTogether(c.peers, "prod", first)()
		assert.Equal(t, c.fullName("prod"), c.listed(first).Name)
		assert.Equal(t, c.up.Address()+"/team/app@"+second.Digest.String(), c.listed(second).Name)
	})
}

func TestAnIncompleteNewerDigestIsPassedOverInAnOutage(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2)
		complete := c.push("prod", spec{Seed: 1})
		c.peers[0].pull("prod", complete)
		c.awaitReplicas(complete, 2)
		newer := c.push("prod", spec{Seed: 2})
		c.up.Hold(newer.Largest.Digest, 10)
		got, err := c.peers[0].client("team/app", "").Resolve(t.Context(), "prod")
		require.NoError(t, err)
		require.Equal(t, newer.Digest, got)
		c.up.Fail(testregistry.Down)
		pullTogether(c.peers, "prod", complete)()
	})
}

func TestRetryAfterIsHonouredOnlyWhenTheMeshCanAnswer(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		p, cached := c.peers[0], c.push("v1", spec{Seed: 1})
		p.pull("v1", cached)
		c.awaitReplicas(cached, 1)
		c.up.Fail(http.StatusTooManyRequests)
		p.pull("v1", cached)

		c.up.ResetCounts()
		p.pull("v1", cached)
		assert.Zero(t, c.up.Counts().Requests, "upstream was not left alone")
		_, err := p.try("v2", "")
		assert.Equal(t, http.StatusTooManyRequests, testregistry.StatusOf(err))

		c.up.Fail(testregistry.Healthy)
		p.pull("v2", c.push("v2", spec{Seed: 2}))
	})
}

func TestADeletedImageIsServedAndFlagged(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2)
		image := c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		c.awaitReplicas(image, 2)
		assert.False(t, c.listed(image).GoneUpstream)
		c.up.DeleteImage("team/app", image)
		c.peers[1].pull("v1", image)
		c.peers[1].pull(image.Digest.String(), image)
		assert.True(t, c.listed(image).GoneUpstream)

		c.peers[1].pull("v1", c.up.Push("team/app", "v1", image))
		assert.False(t, c.listed(image).GoneUpstream)
	})
}

func TestAPolicyBlockIsPassedOn(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		image := c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		c.up.Fail(http.StatusPreconditionFailed)
		for _, reference := range []string{"v1", image.Digest.String()} {
			_, err := c.peers[0].try(reference, "")
			assert.Equal(t, http.StatusPreconditionFailed, testregistry.StatusOf(err))
		}
	})
}

func TestTagTTLSparesUpstreamAcrossTheMesh(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, func(cfg *node.Config) { cfg.TagTTL = time.Hour })
		image := c.push("v1", spec{Seed: 1})
		c.peers[0].pull("v1", image)
		c.awaitReplicas(image, 2)
		moved := c.push("v1", spec{Seed: 2})
		c.up.ResetCounts()
		c.peers[1].pull("v1", image)
		assert.Zero(t, c.up.Counts().Requests)

		shortTTL := c.add(func(cfg *node.Config) { cfg.TagTTL = time.Nanosecond })
		c.awaitFormed()
		shortTTL.pull("v1", moved)
	})
}
