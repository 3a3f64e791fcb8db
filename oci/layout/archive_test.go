package layout

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

// classic is what 'docker save' writes: one image for each JSON list of tags, and a layer that all share.
func classic(tb testing.TB, tagLists ...string) []file {
	tb.Helper()
	files := []file{{"./base/layer.tar", []byte("base")}}
	var entries []string
	for i, tags := range tagLists {
		layer := fmt.Sprint("layer", i)
		config := fmt.Appendf(nil, `{"rootfs":{"diff_ids":[%q,%q]}}`, digest.FromString("base"), digest.FromString(layer))
		configName := digest.FromBytes(config).Encoded() + ".json"
		files = append(files, file{"./" + configName, config}, file{"./" + layer + "/layer.tar", []byte(layer)})
		entries = append(entries,
			fmt.Sprintf(`{"Config":%q,"RepoTags":%s,"Layers":["base/layer.tar","./%s/layer.tar"]}`, configName, tags, layer))
	}
	return append(files, file{"./manifest.json", []byte("[" + strings.Join(entries, ",") + "]")})
}

func namesOf(archive *Archive) []string {
	var names []string
	for _, image := range archive.Images {
		names = append(names, image.Name.Repository.String()+":"+image.Name.Tag)
	}
	return names
}

// sent returns what a peer gets of an archive, having verified it.
func sent(t *testing.T, archive *Archive) []digest.Digest {
	t.Helper()
	var stream bytes.Buffer
	require.NoError(t, archive.Rewrite(&stream))
	var digests []digest.Digest
	require.NoError(t, Stream(&stream, func(images []Image) error {
		assert.Equal(t, archive.Images, images)
		return nil
	}, func(d digest.Digest, _ int64, content io.Reader) error {
		actual, err := digest.FromReader(content)
		assert.Equal(t, d, actual)
		digests = append(digests, d)
		return err
	}))
	return digests
}

func without(files []file, blobs ...testregistry.Blob) []file {
	return slices.DeleteFunc(slices.Clone(files), func(f file) bool {
		return slices.ContainsFunc(blobs, func(blob testregistry.Blob) bool { return strings.HasSuffix(f.name, blob.Digest.Encoded()) })
	})
}

func TestAClassicArchiveGivesEveryTagAndReportsUntaggedImages(t *testing.T) {
	archive, err := check(pack(t, classic(t, `["nginx:1","reg.example:5000/web:v2"]`, `null`, `["team/app:v1"]`)), "")
	require.NoError(t, err)
	assert.True(t, archive.Converted)
	assert.Equal(t, []string{"docker.io/library/nginx:1", "reg.example:5000/web:v2", "docker.io/team/app:v1"}, namesOf(archive))
	assert.Len(t, archive.Unnamed, 1)
	assert.Len(t, sent(t, archive), 7, "a manifest, a config and a layer for each of two images, and the shared layer")
}

func TestANameIsGivenOnlyToAnArchiveOfOneImage(t *testing.T) {
	for _, tags := range []string{`null`, `["a:1","b:2"]`} {
		archive, err := check(pack(t, classic(t, tags)), "reg.example/app")
		require.NoError(t, err)
		assert.Equal(t, []string{"reg.example/app:latest"}, namesOf(archive))
	}
	_, err := check(pack(t, classic(t, `["a:1"]`, `null`)), "reg.example/app")
	require.ErrorContains(t, err, "several images")
	_, err = check(pack(t, classic(t, `[]`)), "")
	require.ErrorContains(t, err, "--name")
}

func TestARepeatedTagGoesToTheLastImage(t *testing.T) {
	archive, err := check(pack(t, classic(t, `["reg.example/a:1"]`, `["reg.example/a:1"]`)), "")
	require.NoError(t, err)
	assert.Equal(t, []string{"reg.example/a:", "reg.example/a:1"}, namesOf(archive))
}

func TestNamesAreReadAsEachToolWritesThem(t *testing.T) {
	image := small()
	for tool, c := range map[string]struct{ containerd, ref, want string }{
		"ctr and Docker":  {"docker.io/library/nginx:1", "1", "docker.io/library/nginx:1"},
		"ctr, by digest":  {"reg.example/app@" + image.Digest.String(), "", "reg.example/app:"},
		"a short name":    {"nginx", "", "docker.io/library/nginx:latest"},
		"podman, skopeo":  {"", "localhost/app:v1", "localhost/app:v1"},
		"only a tag":      {"", "v1", ""},
		"a node's own ID": {image.Digest.String(), "", ""},
	} {
		top := image.Top()
		index, err := json.Marshal(v1.Index{Manifests: []v1.Descriptor{{
			MediaType: top.MediaType, Digest: top.Digest, Size: top.Size,
			Annotations: map[string]string{containerdName: c.containerd, v1.AnnotationRefName: c.ref},
		}}})
		require.NoError(t, err)
		archive, err := check(pack(t, append(foreign(image, ""), file{"index.json", index})), "")
		if c.want == "" {
			assert.ErrorContains(t, err, "--name", tool)
			continue
		}
		require.NoError(t, err, tool)
		assert.Equal(t, []string{c.want}, namesOf(archive), tool)
	}
}

func TestTheLayoutIsPreferredToTheClassicFormatIfItHasNames(t *testing.T) {
	image := small()
	archive, err := check(pack(t, append(classic(t, `["classic:1"]`), foreign(image, "layout:1")...)), "")
	require.NoError(t, err)
	assert.False(t, archive.Converted)
	assert.Equal(t, "docker.io/library/layout:1@"+image.Digest.String(), archive.Images[0].Name.String())

	for _, layout := range [][]file{foreign(image, "1"), {{"index.json", []byte(`{"manifests":null}`)}}} {
		archive, err = check(pack(t, append(classic(t, `["classic:1"]`), layout...)), "")
		require.NoError(t, err)
		assert.Equal(t, []string{"docker.io/library/classic:1"}, namesOf(archive))
	}
}

func TestADamagedLayoutIsNotTakenForAClassicArchive(t *testing.T) {
	_, err := check(pack(t, append(classic(t, `["a:1"]`), file{"oci-layout", []byte(`{"imageLayoutVersion":"1.0.0"}`)})), "")
	require.ErrorContains(t, err, "no index.json")
	_, err = check(pack(t, append(foreign(small(), "a:1"), file{"oci-layout", []byte(`{"imageLayoutVersion":"3.0.0"}`)})), "")
	require.ErrorContains(t, err, "not of version 1.0.0")
}

func TestOnlyCompletePlatformsAreImported(t *testing.T) {
	for _, nested := range []bool{false, true} {
		image := testregistry.NewImage(testregistry.Spec{
			Layers: []int64{100}, Platforms: []string{"linux/amd64", "linux/arm64", "linux/s390x"}, Attestation: true, Nested: nested,
		})
		amd64Layer, arm64Layer, s390xManifest := image.Blobs[0], image.Blobs[2], image.Manifests[2]
		files := without(foreign(image, "reg.example/app:v1"), arm64Layer, s390xManifest)
		archive, err := check(pack(t, files), "")
		require.NoError(t, err)
		complete, missing := archive.Platforms(archive.Images[0])
		assert.Equal(t, []string{"linux/amd64"}, complete)
		assert.Equal(t, []string{"linux/arm64", "linux/s390x"}, missing)
		assert.Contains(t, sent(t, archive), amd64Layer.Digest)
		assert.NotContains(t, sent(t, archive), image.Manifests[1].Digest)

		_, err = check(pack(t, without(files, amd64Layer)), "")
		assert.ErrorContains(t, err, "lacks "+amd64Layer.Digest.String(), "an attestation alone is no image")
	}
}

func TestAnIndexMayListBlobs(t *testing.T) {
	layer := testregistry.NewBlob(v1.MediaTypeImageLayer, []byte("not JSON"))
	index := testregistry.NewBlob(v1.MediaTypeImageIndex,
		fmt.Appendf(nil, `{"schemaVersion":2,"manifests":[{"mediaType":%q,"digest":%q,"size":%d}]}`, layer.MediaType, layer.Digest, layer.Size))
	archive, err := check(pack(t, foreign(testregistry.ImageOf([]testregistry.Blob{index}, layer), "reg.example/cache:v1")), "")
	require.NoError(t, err)
	assert.Equal(t, []digest.Digest{index.Digest, layer.Digest}, sent(t, archive))
}

func TestTruncationIsNeverMistakenForAMissingPlatform(t *testing.T) {
	image := testregistry.NewImage(testregistry.Spec{Layers: []int64{100}, Platforms: []string{"linux/amd64", "linux/arm64"}})
	archive, err := check(pack(t, foreign(image, "reg.example/app:v1")), "")
	require.NoError(t, err)
	var indexFirst bytes.Buffer
	require.NoError(t, archive.Rewrite(&indexFirst))
	const lastBlockAndEndMarker = 3 * 512
	for _, data := range [][]byte{indexFirst.Bytes(), pack(t, classic(t, `["a:1"]`))} {
		for size := 0; size <= len(data)-lastBlockAndEndMarker; size += 64 {
			_, err := check(data[:size], "")
			require.Error(t, err, "cut at %d of %d", size, len(data))
		}
	}
}

// Names are left out of the comparison, since a plain tar file has no checksum for them.
func TestNoFlippedBitChangesAnImage(t *testing.T) {
	for _, files := range [][]file{classic(t, `["a:1"]`), foreign(small(), "reg.example/app:v1")} {
		data := pack(t, files)
		good, err := check(data, "")
		require.NoError(t, err)
		for at := range data {
			if data[at] == 0 {
				continue // mostly padding
			}
			flipped := slices.Clone(data)
			flipped[at] ^= 1 << (at % 8)
			archive, err := check(flipped, "")
			if err == nil {
				require.Equal(t, sent(t, good), sent(t, archive), "byte %d", at)
				require.Equal(t, good.Images[0].MediaType, archive.Images[0].MediaType, "byte %d", at)
			}
		}
	}
}
