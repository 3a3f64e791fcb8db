package node_test

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// addBehindLyingMirror starts a peer whose mirror sends every blob of an image with one wrong byte.
func (c *cluster) addBehindLyingMirror(image *testregistry.Image, adjust ...func(*node.Config)) *peer {
	c.other.Push("team/app", "v1", image)
	c.other.SetQuirks(testregistry.WrongBytes)
	p := c.add(append(adjust, func(cfg *node.Config) {
		cfg.Upstream.Mirrors = []string{c.up.Address() + "=http://" + c.other.Address()}
	})...)
	c.awaitFormed()
	return p
}

func TestAMirrorsWrongBytesAreReplacedWhileNoneWasSent(t *testing.T) {
	t.Run("small blobs", func(t *testing.T) {
		inBubble(t, func(t *testing.T) {
			c := newCluster(t, 0, replicas(1))
			image := c.push("v1", spec{Seed: 1, Layers: []int64{100 * kib, 10}})
			c.addBehindLyingMirror(image).pull("v1", image)
		})
	})
	t.Run("no runtime", func(t *testing.T) {
		inBubble(t, func(t *testing.T) {
			c := newCluster(t, 0, replicas(1))
			image := c.push("v1", spec{Seed: 1, Layers: []int64{mib}})
			_, err := c.addBehindLyingMirror(image).api.Fetch(t.Context(), api.FetchRequest{Image: c.fullName("v1")})
			require.NoError(t, err)
		})
	})
}

func TestAfterAMirrorsWrongBytesTheNextAttemptAvoidsIt(t *testing.T) {
	for name, room := range map[string]int64{"stored": 64 * mib, "passed through": 2 * mib} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				c := newCluster(t, 0, replicas(1))
				image := c.push("v1", spec{Seed: 1, Layers: []int64{4 * mib}, NoIndex: true})
				p := c.addBehindLyingMirror(image, maxSize(room))
				c.other.SetQuirks(0)
				config := image.Blobs[len(image.Blobs)-1]
				require.NoError(t, p.client("team/app", "").Blob(t.Context(), config.Digest))
				c.other.SetQuirks(testregistry.WrongBytes)

				gate := c.other.Hold(image.Largest.Digest, 3*mib)
				finish := p.openBlob(image.Largest)
				gate.Release()
				require.Error(t, finish())
				assert.Contains(t, p.log.String(), "mirror "+c.other.Address())
				p.pull("v1", image)
			})
		})
	}
}

func TestAFullResponseIsVerifiedAcrossSources(t *testing.T) {
	for name, header := range map[string]http.Header{"plain": nil, "as a range": {"Range": {"bytes=0-"}}} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				c := newCluster(t, 1, replicas(1))
				p, image := c.peers[0], c.push("v1", spec{Seed: 1, Layers: []int64{8 * mib}, NoIndex: true})
				layer := image.Largest

				// A chunk that the download no longer has in memory is damaged, so the reader goes on from upstream, which now lies.
				gate := c.up.Hold(layer.Digest, 3*mib)
				defer gate.Release()
				first := p.openBlob(layer)
				<-gate.Reached()
				var partial string
				c.await("the first chunks are on disk", func() bool {
					partial = p.unfinishedFile(layer, 3*mib)
					return partial != ""
				})
				flipByte(t, partial, 600*kib)
				c.up.SetQuirks(testregistry.WrongBytes)
				response, err := p.client("team/app", "").Open(t.Context(), http.MethodGet, "blobs/"+layer.Digest.String(), header)
				require.NoError(t, err)
				defer response.Body.Close()
				_, err = io.CopyN(io.Discard, response.Body, 900*kib)
				require.NoError(t, err)
				gate.Release()
				_, err = io.Copy(io.Discard, response.Body)
				assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
				_ = first() // it may end either way, and checks that it is not complete and wrong
			})
		})
	}
}

// unfinishedFile is the path of a blob's download once that has the given size, or "".
func (p *peer) unfinishedFile(blob testregistry.Blob, size int64) string {
	paths, _ := filepath.Glob(filepath.Join(p.cfg.DataDir, "partial", "*"+blob.Digest.Encoded()))
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil && info.Size() >= size {
			return path
		}
	}
	return ""
}
