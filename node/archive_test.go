package node_test

import (
	"bytes"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci/layout"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestImagesCrossAnAirGapWithTheirDigests(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, replicas(1))
		private := c.push("team/secret:v1", spec{Seed: 1, Platforms: []string{"linux/amd64", "linux/arm64"}})
		open := c.push("v1", spec{Seed: 2, Nested: true, Shared: []testregistry.Blob{private.Largest}, Layers: []int64{0, 10}})
		c.up.Push("team/copy", "v1", open)
		c.up.Restrict("team/secret", alice)
		c.peers[0].pullAs(alice, "team/secret:v1", private)
		c.peers[0].pull("v1", open)
		c.peers[0].pull("team/copy:v1", open)
		c.up.Close()
		var archive bytes.Buffer
		request := api.ExportRequest{Images: []string{c.fullName("team/secret:v1"), c.fullName("v1"),
			c.up.Address() + "/team/copy@" + open.Digest.String()}}
		c.await("the export", func() bool { archive.Reset(); return c.peers[1].api.Export(t.Context(), request, &archive) == nil })
		require.ErrorContains(t, c.peers[1].api.Export(t.Context(), api.ExportRequest{Images: []string{c.fullName("v2")}}, &archive),
			"no complete replica")
		checked, err := layout.Check(bytes.NewReader(archive.Bytes()), int64(archive.Len()), "")
		require.NoError(t, err)
		c.stopAll()

		arm := c.add(func(cfg *node.Config) { cfg.Platforms = []string{"linux/arm64"} })
		_, err = arm.api.Import(t.Context(), checked)
		require.ErrorContains(t, err, "linux/arm64")
		assert.Empty(t, c.listed(open).Name, "part of a refused archive was imported")
		arm.stop()

		first, second := c.add(replicas(2)), c.add(replicas(2))
		other, err := secret.Parse(secret.Generate())
		require.NoError(t, err)
		_, err = first.apiWith(other).Import(t.Context(), checked)
		require.Error(t, err)
		result, err := first.api.Import(t.Context(), checked)
		require.NoError(t, err)
		assert.Len(t, result.Images, 3)
		c.awaitReplicas(private, 2)
		second.pull("team/secret:v1", private)
		second.pull("v1", open)
		second.pull("team/copy:"+open.Digest.String(), open)
	})
}

// archiveOf returns a checked archive of team/app:v1 with all the image's manifests, and these of its blobs.
func (c *cluster) archiveOf(image *testregistry.Image, blobs []testregistry.Blob) *layout.Archive {
	c.t.Helper()
	name, err := ref.Parse(c.fullName("v1") + "@" + image.Digest.String())
	require.NoError(c.t, err)
	var archive bytes.Buffer
	w, err := layout.Write(&archive, []layout.Image{{Name: name, MediaType: image.Top().MediaType, Size: image.Top().Size}})
	require.NoError(c.t, err)
	for _, blob := range slices.Concat(image.Manifests, blobs) {
		require.NoError(c.t, w.Add(blob.Digest, blob.Size, func() (io.ReadCloser, error) { return io.NopCloser(blob.Reader(0)), nil }))
	}
	require.NoError(c.t, w.Close())
	checked, err := layout.Check(bytes.NewReader(archive.Bytes()), int64(archive.Len()), "")
	require.NoError(c.t, err)
	return checked
}

// newTwoPlatformCluster has no registry. It returns an image, and the blobs of each of its platforms.
func newTwoPlatformCluster(t *testing.T) (c *cluster, image *testregistry.Image, amd64, arm64 []testregistry.Blob) {
	t.Helper()
	platforms := []string{"linux/amd64", "linux/arm64"}
	c = newCluster(t, 2, replicas(2), func(cfg *node.Config) { cfg.Platforms = platforms })
	c.up.Close()
	image = testregistry.NewImage(spec{Layers: []int64{kib}, Platforms: platforms})
	return c, image, image.Blobs[:2], image.Blobs[2:]
}

func TestArchivesOfOnePlatformEachAddUp(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c, image, amd64, arm64 := newTwoPlatformCluster(t)
		result, err := c.peers[0].api.Import(t.Context(), c.archiveOf(image, amd64))
		require.NoError(t, err)
		assert.Empty(t, result.Incomplete)
		c.awaitReplicas(image, 2)
		assert.Equal(t, []string{"linux/arm64"}, c.listed(image).MissingPlatforms)
		c.peers[1].pull("v1", image)

		var exported bytes.Buffer
		require.NoError(t, c.peers[1].api.Export(t.Context(), api.ExportRequest{Images: []string{c.fullName("v1")}}, &exported))
		checked, err := layout.Check(bytes.NewReader(exported.Bytes()), int64(exported.Len()), "")
		require.NoError(t, err)
		complete, _ := checked.Platforms(checked.Images[0])
		assert.Equal(t, []string{"linux/amd64"}, complete)

		result, err = c.peers[1].api.Import(t.Context(), c.archiveOf(image, arm64))
		require.NoError(t, err)
		assert.Empty(t, result.Incomplete)
		c.await("both peers have both platforms", func() bool {
			row := c.listed(image)
			return len(row.Holders) == 2 && row.MissingPlatforms == nil && c.peers[0].stores(arm64[0].Digest)
		})
	})
}

func TestImportSaysWhenTheReplicasCannotBeComplete(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c, image, amd64, arm64 := newTwoPlatformCluster(t)
		_, err := c.peers[0].api.Import(t.Context(), c.archiveOf(image, image.Blobs))
		require.NoError(t, err)
		c.awaitReplicas(image, 2)
		_, err = c.peers[0].api.Evict(t.Context(), api.EvictRequest{Image: c.fullName("v1")})
		require.NoError(t, err)
		c.await("the eviction", func() bool { return !c.peers[0].stores(arm64[0].Digest) && !c.peers[1].stores(arm64[0].Digest) })

		result, err := c.peers[0].api.Import(t.Context(), c.archiveOf(image, amd64))
		require.NoError(t, err)
		assert.Equal(t, result.Images, result.Incomplete)
		c.await("the other peer has the layer", func() bool { return c.peers[1].stores(amd64[0].Digest) })
	})
}

func TestImportWaitsForALayerThatThePeerIsDownloading(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, replicas(1))
		image := c.push("v1", spec{Layers: []int64{mib}})
		archive := c.archiveOf(image, image.Blobs)
		gate := c.up.Hold(image.Largest.Digest, 512*kib)
		defer gate.Release()
		wait := pullTogether(c.peers, "v1", image)
		c.await("the download has begun", func() bool { _, stored := c.peers[0].files(); return stored >= 512*kib })

		release := time.AfterFunc(time.Second, gate.Release)
		defer release.Stop()
		_, err := c.peers[0].api.Import(t.Context(), archive)
		gate.Release()
		wait()
		require.NoError(t, err)
	})
}
