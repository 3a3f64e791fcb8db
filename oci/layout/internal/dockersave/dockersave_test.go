package dockersave

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/oci/layout/internal/tarindex"
)

// archive maps file names to their content.
type archive map[string]string

type countingReader struct {
	file  io.ReaderAt
	bytes int
}

func (c *countingReader) ReadAt(data []byte, offset int64) (int, error) {
	n, err := c.file.ReadAt(data, offset)
	c.bytes += n
	return n, err
}

func (a archive) convert(t *testing.T) (images []Image, bytesRead int, err error) {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, name := range slices.Sorted(maps.Keys(a)) {
		require.NoError(t, w.WriteHeader(&tar.Header{Name: name, Size: int64(len(a[name]))}))
		_, err := io.WriteString(w, a[name])
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	counter := &countingReader{file: bytes.NewReader(out.Bytes())}
	files, err := tarindex.Read(counter, int64(out.Len()))
	require.NoError(t, err)
	images, err = Convert(files)
	return images, counter.bytes, err
}

func configOf(layers ...string) string {
	var diffIDs []string
	for _, layer := range layers {
		diffIDs = append(diffIDs, fmt.Sprintf("%q", digest.FromString(layer)))
	}
	return `{"os":"linux","architecture":"amd64","rootfs":{"type":"layers","diff_ids":[` + strings.Join(diffIDs, ",") + `]}}`
}

func twoLayers() archive {
	return archive{
		ListFile:      `[{"Config":"config.json","RepoTags":["app:v1"],"Layers":["a","b"]}]`,
		"config.json": configOf("one", "two"), "a": "one", "b": "two",
	}
}

func gzipped(t *testing.T, text string) string {
	t.Helper()
	var out strings.Builder
	w := gzip.NewWriter(&out)
	_, err := io.WriteString(w, text)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return out.String()
}

func onlyManifest(t *testing.T, files archive) v1.Manifest {
	t.Helper()
	images, _, err := files.convert(t)
	require.NoError(t, err)
	require.Len(t, images, 1)
	var manifest v1.Manifest
	require.NoError(t, json.Unmarshal(images[0].Manifest, &manifest))
	assert.Equal(t, images[0].MediaType, manifest.MediaType)
	return manifest
}

func TestTheManifestsBytesNeverChange(t *testing.T) {
	images, _, err := twoLayers().convert(t)
	require.NoError(t, err)
	want := fmt.Sprintf(`{"schemaVersion":2,"mediaType":"application/vnd.docker.distribution.manifest.v2+json",`+
		`"config":{"mediaType":"application/vnd.docker.container.image.v1+json","digest":%q,"size":%d},"layers":[`+
		`{"mediaType":"application/vnd.docker.image.rootfs.diff.tar","digest":%q,"size":3},`+
		`{"mediaType":"application/vnd.docker.image.rootfs.diff.tar","digest":%q,"size":3}]}`,
		digest.FromString(configOf("one", "two")), len(configOf("one", "two")), digest.FromString("one"), digest.FromString("two"))
	assert.Equal(t, digest.FromString(want), digest.FromBytes(images[0].Manifest), "%s", images[0].Manifest)
}

func TestEachLayerKeepsItsCompression(t *testing.T) {
	files := twoLayers()
	files["b"] = gzipped(t, "two")
	manifest := onlyManifest(t, files)
	assert.Equal(t, "application/vnd.docker.image.rootfs.diff.tar", manifest.Layers[0].MediaType)
	assert.Equal(t, "application/vnd.docker.image.rootfs.diff.tar.gzip", manifest.Layers[1].MediaType)
	assert.Equal(t, digest.FromString(files["b"]), manifest.Layers[1].Digest)

	encoder, err := zstd.NewWriter(nil)
	require.NoError(t, err)
	files["a"] = string(encoder.EncodeAll([]byte("one"), nil))
	manifest = onlyManifest(t, files)
	assert.Equal(t, v1.MediaTypeImageManifest, manifest.MediaType)
	assert.Equal(t, v1.MediaTypeImageConfig, manifest.Config.MediaType)
	assert.Equal(t, v1.MediaTypeImageLayerZstd, manifest.Layers[0].MediaType)
	assert.Equal(t, v1.MediaTypeImageLayerGzip, manifest.Layers[1].MediaType)
}

func TestAForeignLayerKeepsItsURLOnlyIfTheArchiveLacksIt(t *testing.T) {
	files := twoLayers()
	files[ListFile] = fmt.Sprintf(`[{"Config":"config.json","Layers":["a","b"],"LayerSources":{%q:`+
		`{"mediaType":"application/vnd.docker.image.rootfs.foreign.diff.tar.gzip","digest":%q,"size":9,"urls":["https://layers.example/a"]}}}]`,
		digest.FromString("one"), digest.FromString("elsewhere"))
	included := onlyManifest(t, files).Layers[0]
	assert.Equal(t, digest.FromString("one"), included.Digest)
	assert.Empty(t, included.URLs)

	delete(files, "a")
	foreign := onlyManifest(t, files).Layers[0]
	assert.Equal(t, digest.FromString("elsewhere"), foreign.Digest)
	assert.Equal(t, []string{"https://layers.example/a"}, foreign.URLs)
}

func TestASharedLayerIsReadOnce(t *testing.T) {
	layer := strings.Repeat("x", 1<<20)
	entries := slices.Repeat([]string{`{"Config":"config.json","Layers":["a"]}`}, 50)
	images, bytesRead, err := archive{ListFile: "[" + strings.Join(entries, ",") + "]", "config.json": configOf(layer), "a": layer}.convert(t)
	require.NoError(t, err)
	assert.Len(t, images, 50)
	assert.Less(t, bytesRead, 2*len(layer))
}

func TestDamageIsNamed(t *testing.T) {
	rename := func(files archive, from, to string) {
		files[to] = files[from]
		files[ListFile] = strings.Replace(files[ListFile], `"`+from+`"`, `"`+to+`"`, 1)
	}
	other := digest.FromString("other")
	for _, c := range []struct {
		cause  string
		damage func(archive)
	}{
		{"does not match its diff ID", func(files archive) { files["b"] = "too" }},
		{"does not match its diff ID", func(files archive) { files["b"] = gzipped(t, "too") }},
		{"gzip compression is damaged", func(files archive) { files["b"] = gzipped(t, "two")[:20] }},
		{`lacks "b"`, func(files archive) { delete(files, "b") }},
		{`lacks "config.json"`, func(files archive) { delete(files, "config.json") }},
		{"lists 2 layers and the config 1", func(files archive) { files["config.json"] = configOf("one") }},
		{`config "config.json" is unreadable`, func(files archive) { files["config.json"] = "{" }},
		{"manifest.json is unreadable", func(files archive) { files[ListFile] = "{}" }},
		{"digest in its name", func(files archive) { rename(files, "config.json", other.Encoded()+".json") }},
		{"digest in its name", func(files archive) { rename(files, "config.json", other.String()) }},
		{"digest in its name", func(files archive) { rename(files, "config.json", "blobs/sha256/"+other.Encoded()) }},
		{"digest in its name", func(files archive) { rename(files, "a", other.Encoded()+".tar.gz") }},
	} {
		files := twoLayers()
		c.damage(files)
		_, _, err := files.convert(t)
		assert.ErrorContains(t, err, c.cause)
		assert.ErrorContains(t, err, " again", "the cure")
	}
}
