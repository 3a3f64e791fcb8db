package fleet_test

import (
	"bytes"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

const alice = "alice:secret"

// transfer copies the tag v1 from one mesh to another.
type transfer struct {
	t         *testing.T
	hub, edge *nodetest.Peer
	name      ref.Image
	// asked lists the parts that the edge has asked for.
	asked []api.Part
	// alter, if set, changes the bytes of a part on their way.
	alter func(part api.Part, content []byte) []byte
}

// newTransfer gives the hub a replica, and then takes upstream down.
func newTransfer(t *testing.T, c *nodetest.Cluster, image *testregistry.Image, credential string) *transfer {
	t.Helper()
	x := &transfer{t: t, hub: c.AddAlone("hub"), edge: c.Add(), name: nodetest.Tagged("v1")}
	x.name.Digest = c.Push("v1", image).Digest
	x.hub.Prefetch("v1", credential)
	c.Upstream.Fail(testregistry.Down)
	return x
}

func (x *transfer) export(part api.Part) ([]byte, error) {
	stream, err := x.hub.Fleet.Open(x.t.Context(), x.name, part, nil)
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return io.ReadAll(stream)
}

func (x *transfer) run(credentials ...oci.Credential) error {
	root, err := x.hub.Fleet.Describe(x.t.Context(), x.name)
	require.NoError(x.t, err)
	x.asked = nil
	return x.edge.Fleet.Import(x.t.Context(), x.name, root, credentials, func(part api.Part) (io.Reader, error) {
		x.asked = append(x.asked, part)
		content, err := x.export(part)
		if x.alter != nil {
			content = x.alter(part, content)
		}
		return bytes.NewReader(content), err
	})
}

func partOf(blob testregistry.Blob) api.Part {
	return api.Part{Digest: blob.Digest.String(), Length: blob.Size}
}

func TestEachPartCrossesOnceAndNoneIfTheMeshHasTheImage(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		image := nodetest.NewImage(1)
		x := newTransfer(t, c, image, "")
		require.NoError(t, x.run())
		assert.Len(t, x.asked, len(image.Manifests)+len(image.Blobs))
		require.NoError(t, x.run())
		assert.Empty(t, x.asked)
		_, err := x.edge.Pull("v1", "")
		assert.NoError(t, err)
	})
}

func TestAnImportWithAWrongPartPublishesNothing(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		image := nodetest.NewImage(1)
		x := newTransfer(t, c, image, "")
		x.alter = func(part api.Part, content []byte) []byte {
			if part == partOf(image.Largest) {
				content[0] ^= 0xff
			}
			return content
		}
		require.ErrorIs(t, x.run(), store.ErrMismatch)
		assert.Nil(t, x.edge.Records.Image(nodetest.ID(image)))
		assert.Empty(t, x.edge.Records.History(nodetest.Tagged("v1")))
	})
}

func TestAPrivateImageIsReadableOnlyWithTheCredentialsThatCameWithIt(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		c.Upstream.Restrict(nodetest.Path, alice)
		x := newTransfer(t, c, nodetest.NewImage(1), alice)
		require.NoError(t, x.run(nodetest.Credential(alice)))
		_, err := x.edge.Pull("v1", alice)
		require.NoError(t, err)
		_, err = x.edge.Pull("v1", "")
		assert.Equal(t, http.StatusServiceUnavailable, testregistry.StatusOf(err))
	})
}

func TestOnlyWhatTheImageListsIsExportedAndOnlyUpToItsEnd(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		image := nodetest.NewImage(1)
		x := newTransfer(t, c, image, "")
		c.Upstream.Fail(testregistry.Healthy)
		other := c.Push("v2", nodetest.NewImage(2))
		x.hub.Prefetch("v2", "")
		layer := image.Largest

		for _, part := range []api.Part{
			partOf(other.Largest),
			{Digest: layer.Digest.String(), Offset: 1, Length: layer.Size},
			{Digest: layer.Digest.String(), Offset: -1, Length: layer.Size + 1},
		} {
			_, err := x.export(part)
			assert.Equal(t, http.StatusNotFound, oci.StatusOf(err), part)
		}
		rest, err := x.export(api.Part{Digest: layer.Digest.String(), Offset: 100, Length: layer.Size - 100})
		require.NoError(t, err)
		assert.Equal(t, layer.Bytes()[100:], rest)
	})
}

func TestALayerOfAPlatformThatTheHubDoesNotKeepComesFromUpstream(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		image := nodetest.NewImage(1, nodetest.Platform, "linux/arm64")
		x := newTransfer(t, c, image, "")
		c.Upstream.Fail(testregistry.Healthy)
		layer := image.Blobs[2]
		content, err := x.export(partOf(layer))
		require.NoError(t, err)
		assert.Equal(t, layer.Bytes(), content)
	})
}
