package archive

import (
	"slices"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/layout"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func TestAnImageIsKeptIfItIsCompleteForAKeptPlatform(t *testing.T) {
	const amd64, arm64, notBuilt = "linux/amd64", "linux/arm64", "linux/s390x"
	image := testregistry.NewImage(testregistry.Spec{Layers: []int64{10}, Platforms: []string{amd64, arm64}, Nested: true})
	arm64Manifest, arm64Layer := image.Manifests[1].Digest, image.Blobs[2].Digest
	for name, c := range map[string]struct {
		kept   []string
		absent []digest.Digest
		want   bool
	}{
		"all are complete":                   {[]string{amd64, arm64}, nil, true},
		"one lacks its manifest":             {[]string{arm64, amd64}, []digest.Digest{arm64Manifest}, true},
		"one lacks a layer":                  {[]string{amd64, arm64}, []digest.Digest{arm64Layer}, true},
		"the only one lacks its manifest":    {[]string{arm64}, []digest.Digest{arm64Manifest}, false},
		"the only one lacks a layer":         {[]string{arm64}, []digest.Digest{arm64Layer}, false},
		"the image is not built for another": {[]string{notBuilt, arm64}, []digest.Digest{arm64Layer}, false},
		"the image is built for none":        {[]string{notBuilt}, nil, true},
	} {
		received := func(d digest.Digest) bool { return !slices.Contains(c.absent, d) }
		assert.Equal(t, c.want, worthKeeping(recordOf(t, image, received), c.kept, received), name)
	}
}

// recordOf builds the record that an import has once those manifests have arrived.
func recordOf(t *testing.T, image *testregistry.Image, received func(digest.Digest) bool) *record.Image {
	t.Helper()
	im := &importer{manifests: map[digest.Digest][]byte{}}
	require.NoError(t, im.begin([]layout.Image{{Name: ref.Image{Digest: image.Digest}, MediaType: image.Top().MediaType, Size: image.Top().Size}}))
	for _, manifest := range image.Manifests {
		if received(manifest.Digest) {
			im.manifests[manifest.Digest] = manifest.Bytes()
		}
	}
	require.NoError(t, im.addListings())
	return im.drafts[0].Image()
}
