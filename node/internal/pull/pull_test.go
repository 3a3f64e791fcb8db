package pull_test

import (
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/endpoint"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const alice = "alice:secret"

func session(name string) endpoint.Caller {
	return endpoint.Caller{Session: name, Credential: nodetest.Credential(alice)}
}

// beginPrivatePull resolves a private tag and reads its manifests, as the session "first".
func beginPrivatePull(t *testing.T, c *nodetest.Cluster) (*nodetest.Peer, *testregistry.Image) {
	t.Helper()
	p := c.Add()
	image := c.Push("v1", nodetest.NewImage(1))
	c.Upstream.Restrict(nodetest.Path, alice)
	for _, name := range []ref.Image{nodetest.Tagged("v1"), {Repository: nodetest.Repository(), Digest: image.Manifests[0].Digest}} {
		_, err := p.Backend.Manifest(t.Context(), session("first"), name, false)
		require.NoError(t, err)
	}
	return p, image
}

func TestAPullIsAuthorizedOnceForItsOwnSessionAndImageUntilItHasBeenIdleForTenSeconds(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p, image := beginPrivatePull(t, c)
		mayRead := func(name string, d digest.Digest) bool {
			_, err := p.Backend.Blob(t.Context(), session(name), nodetest.Repository(), d)
			return err == nil
		}
		time.Sleep(time.Second)
		c.Upstream.Restrict(nodetest.Path)
		assert.False(t, mayRead("second", image.Largest.Digest))
		assert.False(t, mayRead("first", c.Push("v2", nodetest.NewImage(2)).Largest.Digest))
		for range 2 {
			time.Sleep(8 * time.Second)
			assert.True(t, mayRead("first", image.Largest.Digest))
		}
		time.Sleep(11 * time.Second)
		assert.False(t, mayRead("first", image.Largest.Digest))
	})
}

func TestARefusedManifestEndsWhatTheSessionWasAuthorizedFor(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p, image := beginPrivatePull(t, c)
		time.Sleep(time.Second)
		c.Upstream.Restrict(nodetest.Path)
		_, err := p.Backend.Manifest(t.Context(), session("first"), nodetest.Tagged("v1"), true)
		require.Error(t, err)
		_, err = p.Backend.Blob(t.Context(), session("first"), nodetest.Repository(), image.Largest.Digest)
		assert.Error(t, err)
	})
}

func TestAnImageIsProtectedWhileAResponseIsOpenAndThenCompletedWithTheCallersCredential(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p, image := beginPrivatePull(t, c)
		config := image.Blobs[len(image.Blobs)-1]
		blob, err := p.Backend.Blob(t.Context(), session("first"), nodetest.Repository(), config.Digest)
		require.NoError(t, err)
		body, err := blob.Open(t.Context(), 0, blob.Size())
		require.NoError(t, err)
		time.Sleep(15 * time.Second)
		assert.True(t, p.Replicas.InUse(nodetest.ID(image)))
		assert.False(t, p.Stores(image))

		require.NoError(t, body.Close())
		time.Sleep(time.Second)
		assert.False(t, p.Replicas.InUse(nodetest.ID(image)))
		assert.True(t, p.Stores(image))
	})
}

func TestEveryKindOfRequestIsRefusedForARegistryThatIsNotAllowed(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		repo := ref.Repository{Registry: "other.example", Path: nodetest.Path}
		want := p.Registries.Allows(repo.Registry)
		require.Error(t, want)
		d := digest.FromString("any")
		_, manifestErr := p.Backend.Manifest(t.Context(), endpoint.Caller{}, ref.Image{Repository: repo, Tag: "v1"}, true)
		_, blobErr := p.Backend.Blob(t.Context(), endpoint.Caller{}, repo, d)
		_, tagsErr := p.Backend.Tags(t.Context(), endpoint.Caller{}, repo)
		_, referrersErr := p.Backend.Referrers(t.Context(), endpoint.Caller{}, repo, d)
		assert.Equal(t, []error{want, want, want, want}, []error{manifestErr, blobErr, tagsErr, referrersErr})
		assert.Empty(t, p.Registries.Health(), "no request was attempted")
	})
}

func TestAPrefetchSaysWhenTheMeshAnsweredInUpstreamsPlace(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1))
		for _, fault := range []testregistry.Fault{testregistry.Healthy, testregistry.Down} {
			c.Upstream.Fail(fault)
			d, current, err := p.Backend.Prefetch(t.Context(), nodetest.Tagged("v1"), oci.Credential{}, false)
			require.NoError(t, err)
			assert.Equal(t, image.Digest, d)
			assert.True(t, p.Stores(image))
			assert.Equal(t, fault == testregistry.Healthy, current)
		}
	})
}
