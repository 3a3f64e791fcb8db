package node_test

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/runtimes"
)

func withContentStore(t *testing.T) func(*node.Config) {
	return func(cfg *node.Config) { cfg.Runtime.Content = t.TempDir() }
}

func (p *peer) runtimePath(blob testregistry.Blob) string {
	return filepath.Join(p.cfg.Runtime.Content, "blobs/sha256", blob.Digest.Encoded())
}

// runs puts an image in the runtime's content store.
func (p *peer) runs(image *testregistry.Image) {
	for _, blob := range slices.Concat(image.Manifests, image.Blobs) {
		require.NoError(p.t, os.MkdirAll(filepath.Dir(p.runtimePath(blob)), 0o700))
		require.NoError(p.t, os.WriteFile(p.runtimePath(blob), blob.Bytes(), 0o600))
	}
}

func (p *peer) importRunning(name string, image *testregistry.Image, request api.TakeRequest) (complete bool) {
	p.t.Helper()
	request.Image = p.fullName(name) + "@" + image.Digest.String()
	result, err := p.api.Take(p.t.Context(), request)
	require.NoError(p.t, err)
	return result.Whole
}

func (p *peer) refused(name, credential string) {
	p.t.Helper()
	_, err := p.try(name, credential)
	require.Error(p.t, err, "%s as %q", name, credential)
}

func TestRunningImagesAreImportedFromContainerd(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 3, replicas(2), withContentStore(t))
		first, last, open := c.peers[0], c.peers[2], api.TakeRequest{Open: true}
		alive := c.push("alive", spec{Seed: 1})
		lost := testregistry.NewImage(spec{Seed: 2})
		cutOff := c.push("cut", spec{Seed: 3})
		for _, image := range []*testregistry.Image{alive, lost, cutOff} {
			first.runs(image)
		}
		require.True(t, first.importRunning("alive", alive, api.TakeRequest{}))
		require.True(t, first.importRunning("lost", lost, open))
		c.awaitReplicas(alive, 2)
		last.pull("lost", lost)
		assert.Zero(t, c.up.Counts().BlobGets+c.up.Counts().ManifestGets)

		c.up.Fail(testregistry.Down)
		require.True(t, first.importRunning("cut", cutOff, open))
		c.awaitReplicas(cutOff, 2)
		last.pull("cut", cutOff)
		require.True(t, first.importRunning("alive", lost, open))
		last.pull("alive", alive) // what a pod runs does not move a tag

		absent := api.FetchRequest{Image: c.fullName("other/app:v1") + "@" + alive.Digest.String()}
		_, err := last.api.Take(t.Context(), api.TakeRequest{FetchRequest: absent})
		assert.ErrorContains(t, err, "no such file")
	})
}

func TestWhatTheRuntimeLacksOrHasWrongIsDownloaded(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1, withContentStore(t))
		p, image := c.peers[0], c.push("v1", testregistry.Spec{Seed: 1, Layers: []int64{200 * kib, 100 * kib, 50 * kib}})
		p.runs(image)
		require.NoError(t, os.Remove(p.runtimePath(image.Blobs[1])))
		require.NoError(t, os.WriteFile(p.runtimePath(image.Blobs[2]), make([]byte, image.Blobs[2].Size), 0o600))
		p.importRunning("v1", image, api.TakeRequest{})
		c.awaitReplicas(image, 1)
		p.pull("v1", image)
		assert.Equal(t, image.Blobs[1].Size+image.Blobs[2].Size, c.up.Counts().BlobBytes)
	})
}

func TestAnImportedPrivateImageGoesOnlyToCredentialsThatUpstreamAccepts(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 2, withContentStore(t))
		first, other := c.peers[0], c.peers[1]
		c.push("v2", testregistry.Spec{Seed: 2})
		c.up.Restrict("team/app", "ann:right")
		lost := testregistry.NewImage(testregistry.Spec{Seed: 1})
		first.runs(lost)
		as := func(password string) api.TakeRequest {
			return api.TakeRequest{FetchRequest: api.FetchRequest{Username: "ann", Password: password}}
		}

		c.up.Fail(testregistry.Down)
		first.importRunning("v1", lost, as("wrong"))
		c.awaitReplicas(lost, 2)
		other.refused("v1", "")
		other.refused("v1", "ann:wrong")

		c.up.Fail(testregistry.Healthy)
		first.importRunning("v1", lost, api.TakeRequest{Open: true})
		first.importRunning("v1", lost, as("wrong"))
		first.importRunning("v1", lost, as("right"))
		c.up.Fail(testregistry.Down)
		first.importRunning("v1", lost, api.TakeRequest{Open: true})
		other.pullAs("ann:right", "v1", lost)
		other.refused("v1", "")
		other.refused("v1", "ann:wrong")
	})
}

func TestAMirrorThatCannotAnswerSaysSoWithAStatus(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		cached, stuck := c.push("cached", testregistry.Spec{Seed: 1}), c.push("stuck", testregistry.Spec{Seed: 2})
		c.peers[0].pull("cached", cached)
		_, err := c.peers[0].client("team/app", "").Resolve(t.Context(), "cached")
		require.NoError(t, err)
		p := c.add(func(cfg *node.Config) { cfg.Runtime.Mirror, cfg.MirrorTimeout = runtimes.ByTheOperator, time.Second })
		c.awaitFormed()
		mirror := p.mirrorClient("team/app")

		// A layer that stalls is cut short, and its resumption is refused.
		half := stuck.Largest.Size / 2
		defer c.up.Hold(stuck.Largest.Digest, half).Release()
		c.await("the tag is resolved", func() bool { _, err := mirror.Resolve(t.Context(), "stuck"); return err == nil })
		response, err := mirror.Open(t.Context(), http.MethodGet, "blobs/"+stuck.Largest.Digest.String(), nil)
		require.NoError(t, err)
		got, err := io.Copy(io.Discard, response.Body)
		response.Body.Close()
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
		assert.LessOrEqual(t, got, half)
		_, err = mirror.Open(t.Context(), http.MethodGet, "blobs/"+stuck.Largest.Digest.String(), http.Header{"Range": {"bytes=-1"}})
		assert.GreaterOrEqual(t, testregistry.StatusOf(err), http.StatusInternalServerError)

		for _, fault := range []testregistry.Fault{testregistry.Hang, http.StatusTooManyRequests} {
			c.up.Fail(fault)
			_, err = mirror.Resolve(t.Context(), "unknown")
			assert.Equal(t, http.StatusServiceUnavailable, testregistry.StatusOf(err))
			if fault == testregistry.Hang {
				assert.Contains(t, p.log.String(), "does not answer", "it should not have waited for the request's own timeout")
			}
			got, err := mirror.Pull(t.Context(), "cached")
			require.NoError(t, err)
			assert.Equal(t, cached.Digest, got)
		}
	})
}
