package ingest_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ingest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

// source serves a test image's manifests, and lists what it is asked to store.
type source struct {
	image    *testregistry.Image
	failures map[digest.Digest]error
	stored   []digest.Digest
}

func (s *source) ReadManifest(_ context.Context, _ *record.Image, item record.Item) ([]byte, error) {
	at := slices.IndexFunc(s.image.Manifests, func(m testregistry.Blob) bool { return m.Digest == item.Digest })
	return s.image.Manifests[at].Bytes(), s.failures[item.Digest]
}

func (s *source) Store(_ context.Context, _ *record.Image, item record.Item) error {
	if s.failures[item.Digest] == nil {
		s.stored = append(s.stored, item.Digest)
	}
	return s.failures[item.Digest]
}

func (s *source) walk(t *testing.T, platforms ...string) error {
	t.Helper()
	return ingest.Walk(t.Context(), ingest.NewDraft(&record.Image{Root: nodetest.Root(s.image)}), s, ingest.Platforms(platforms...), 1)
}

func digests(blobs ...[]testregistry.Blob) (all []digest.Digest) {
	for _, blob := range slices.Concat(blobs...) {
		all = append(all, blob.Digest)
	}
	return all
}

func twoPlatforms() *testregistry.Image {
	return testregistry.NewImage(testregistry.Spec{Layers: []int64{64}, Platforms: []string{"linux/amd64", "linux/arm64"}, Nested: true})
}

func TestAWalkStoresTheNestedIndexesAndOnlyTheSelectedPlatform(t *testing.T) {
	image := twoPlatforms()
	from := &source{image: image}
	require.NoError(t, from.walk(t, "linux/arm64"))
	assert.ElementsMatch(t, digests(image.Manifests[1:], image.Blobs[2:]), from.stored)
}

func TestASkippedManifestLeavesOutOnlyItsOwnContent(t *testing.T) {
	image := twoPlatforms()
	from := &source{image: image, failures: map[digest.Digest]error{image.Manifests[0].Digest: ingest.ErrSkip}}
	require.NoError(t, from.walk(t, "linux/amd64", "linux/arm64"))
	assert.ElementsMatch(t, digests(image.Manifests[1:], image.Blobs[2:]), from.stored)
}

func TestAWalkStopsAtItsFirstFailure(t *testing.T) {
	image := twoPlatforms()
	from := &source{image: image, failures: map[digest.Digest]error{image.Blobs[0].Digest: io.ErrUnexpectedEOF}}
	require.ErrorIs(t, from.walk(t, "linux/amd64", "linux/arm64"), io.ErrUnexpectedEOF)
	assert.NotContains(t, from.stored, image.Blobs[2].Digest)
}

func indexOf(child testregistry.Blob, times int) testregistry.Blob {
	entry := fmt.Sprintf(`{"mediaType": %q, "digest": %q, "size": %d}`, child.MediaType, child.Digest, child.Size)
	body := fmt.Appendf(nil, `{"schemaVersion": 2, "manifests": [%s]}`, strings.Join(slices.Repeat([]string{entry}, times), ","))
	return testregistry.NewBlob("application/vnd.oci.image.index.v1+json", body)
}

func TestIndexesMayNestOnlyToTheLimit(t *testing.T) {
	for depth, status := range map[int]int{manifest.MaxDepth: 0, manifest.MaxDepth + 1: http.StatusUnprocessableEntity} {
		manifests := nodetest.NewImage(1).Manifests[:1]
		for range depth {
			manifests = append(manifests, indexOf(manifests[len(manifests)-1], 1))
		}
		from := &source{image: testregistry.ImageOf(manifests)}
		assert.Equal(t, status, oci.StatusOf(from.walk(t, nodetest.Platform)), depth)
	}
}

func TestAnImageWithTooManyItemsIsRefusedBeforeAnyIsStored(t *testing.T) {
	child := nodetest.NewImage(1).Manifests[0]
	from := &source{image: testregistry.ImageOf([]testregistry.Blob{child, indexOf(child, record.MaxItems)})}
	require.Error(t, from.walk(t, nodetest.Platform))
	assert.Empty(t, from.stored)
}

func TestPublishingMovesTheTagAndBringsBackAnEvictedImage(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		older := nodetest.NewImage(1)
		newer := nodetest.NewImage(2)
		tombstone := &record.Image{Root: nodetest.Root(newer), EvictedAt: record.TimestampOf(time.Now().Add(time.Hour))}
		p.Records.Write(record.Entry{Repo: nodetest.Repo, Image: tombstone})

		p.Ingester.Publish(t.Context(), nodetest.Tagged("v1"), &record.Image{Root: nodetest.Root(older)}, false)
		p.Ingester.Publish(t.Context(), nodetest.Tagged("v1"), &record.Image{Root: nodetest.Root(newer)}, true)
		assert.Equal(t, []record.ImageID{nodetest.ID(newer), nodetest.ID(older)}, p.Records.History(nodetest.Tagged("v1")))
		assert.False(t, p.State(newer).Unwanted)
		assert.True(t, p.State(newer).Own.Present)
		assert.False(t, p.State(older).Own.Present)
	})
}
