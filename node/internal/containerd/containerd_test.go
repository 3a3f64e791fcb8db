package containerd_test

import (
	"io/fs"
	"net/http"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/containerd"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// withRuntime returns a peer whose containerd has an image, and that content. Upstream is down.
func withRuntime(c *nodetest.Cluster, image *testregistry.Image) (*nodetest.Peer, fstest.MapFS) {
	content := fstest.MapFS{}
	for _, blob := range slices.Concat(image.Manifests, image.Blobs) {
		content[blob.Digest.Encoded()] = &fstest.MapFile{Data: blob.Bytes()}
	}
	p := c.Add()
	p.Containerd.Open = func(d digest.Digest) (fs.File, error) { return content.Open(d.Encoded()) }
	c.Upstream.Fail(testregistry.Down)
	return p, content
}

func running(image *testregistry.Image) containerd.RuntimeImage {
	return containerd.RuntimeImage{Name: ref.Image{Repository: nodetest.Repository(), Tag: "v1", Digest: image.Digest}, NoPullSecrets: true}
}

func TestAnImageIsImportedWithoutUpstreamAndWithoutTheOtherPlatforms(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		image := nodetest.NewImage(1, nodetest.Platform, "linux/arm64")
		p, content := withRuntime(c, image)
		delete(content, image.Manifests[1].Digest.Encoded())
		complete, err := p.Containerd.Import(t.Context(), running(image))
		require.NoError(t, err)
		assert.True(t, complete)
		pulled, err := p.Pull("v1", "")
		require.NoError(t, err)
		assert.Equal(t, image.Digest, pulled)
	})
}

func TestALayerThatIsDiscardedOrDamagedIsLeftToADownload(t *testing.T) {
	for name, spoil := range map[string]func(content fstest.MapFS, file string){
		"discarded": func(content fstest.MapFS, file string) { delete(content, file) },
		"truncated": func(content fstest.MapFS, file string) { content[file].Data = content[file].Data[1:] },
		"altered":   func(content fstest.MapFS, file string) { content[file].Data[0] ^= 0xff },
	} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				image := c.Push("v1", nodetest.NewImage(1))
				p, content := withRuntime(c, image)
				spoil(content, image.Largest.Digest.Encoded())
				complete, err := p.Containerd.Import(t.Context(), running(image))
				require.NoError(t, err)
				assert.False(t, complete)

				c.Upstream.Fail(testregistry.Healthy)
				c.Await("the image is complete", func() bool { return p.State(image).Complete })
				assert.Equal(t, map[digest.Digest]int{image.Largest.Digest: 1}, c.Upstream.Counts().Gets)
			})
		})
	}
}

func TestNothingIsRecordedForARootThatDoesNotMatchItsDigest(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		image := nodetest.NewImage(1)
		p, content := withRuntime(c, image)
		content[image.Digest.Encoded()].Data = nodetest.NewImage(2).Top().Bytes()
		_, err := p.Containerd.Import(t.Context(), running(image))
		require.ErrorIs(t, err, store.ErrMismatch)
		assert.Nil(t, p.Records.Image(nodetest.ID(image)))
	})
}

func TestAnImportDoesNotMoveATagThatTheMeshKnows(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		older := nodetest.NewImage(1)
		p, _ := withRuntime(c, older)
		c.Upstream.Fail(testregistry.Healthy)
		newer := c.Push("v1", nodetest.NewImage(2))
		p.Prefetch("v1", "")
		_, err := p.Containerd.Import(t.Context(), running(older))
		require.NoError(t, err)
		assert.True(t, p.Stores(older))
		assert.Equal(t, []record.ImageID{nodetest.ID(newer)}, p.Records.History(nodetest.Tagged("v1")))
	})
}

func TestAnImportedImageThatNeededAPullSecretStaysPrivate(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		image := nodetest.NewImage(1)
		p, _ := withRuntime(c, image)
		private := running(image)
		private.NoPullSecrets = false
		_, err := p.Containerd.Import(t.Context(), private)
		require.NoError(t, err)
		_, err = p.Pull("v1", "")
		assert.Equal(t, http.StatusServiceUnavailable, testregistry.StatusOf(err))
	})
}
