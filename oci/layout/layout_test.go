package layout

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"slices"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

type file struct {
	name    string
	content []byte
}

// foreign is an image as other tools archive it: under "./", with the index last.
func foreign(image *testregistry.Image, name string) []file {
	var files []file
	for _, blob := range slices.Concat(image.Blobs, image.Manifests) {
		files = append(files, file{"./blobs/sha256/" + blob.Digest.Encoded(), blob.Bytes()})
	}
	top := image.Top()
	return append(files, file{"./index.json", fmt.Appendf(nil,
		`{"manifests":[{"mediaType":%q,"digest":%q,"size":%d,"annotations":{"org.opencontainers.image.ref.name":%q}}]}`, top.MediaType, top.Digest, top.Size, name)})
}

func pack(tb testing.TB, files []file) []byte {
	tb.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, f := range files {
		require.NoError(tb, w.WriteHeader(&tar.Header{Name: f.name, Size: int64(len(f.content))}))
		_, err := w.Write(f.content)
		require.NoError(tb, err)
	}
	require.NoError(tb, w.Close())
	return out.Bytes()
}

func check(data []byte, rename string) (*Archive, error) {
	return Check(bytes.NewReader(data), int64(len(data)), rename)
}

func small() *testregistry.Image {
	return testregistry.NewImage(testregistry.Spec{Layers: []int64{100}})
}

func TestAnotherToolsArchiveIsPutInOrderWithoutWhatDoesNotBelong(t *testing.T) {
	image := small()
	archive, err := check(pack(t, append(foreign(image, "v1"), file{"../../etc/passwd", []byte("x")}, file{"blobs/../../x/y", nil})),
		"nginx:1")
	require.NoError(t, err)
	var ordered bytes.Buffer
	require.NoError(t, archive.Rewrite(&ordered))
	assert.NotContains(t, ordered.String(), "passwd")
	var got []digest.Digest
	require.NoError(t, Stream(&ordered, func(images []Image) error {
		assert.Equal(t, "docker.io/library/nginx:1@"+image.Digest.String(), images[0].Name.String())
		return nil
	}, func(d digest.Digest, _ int64, _ io.Reader) error {
		got = append(got, d)
		return nil
	}))
	assert.Len(t, got, 4)
	assert.Equal(t, []digest.Digest{image.Digest, image.Manifests[0].Digest}, got[:2])
}

func TestABadArchiveIsRefusedWithItsCause(t *testing.T) {
	good := func() []file { return foreign(small(), "reg.example/app:v1") }
	damaged := good()
	damaged[0].content = bytes.Repeat([]byte{1}, 100)
	for cause, data := range map[string][]byte{
		"damaged":               pack(t, damaged),
		"the archive lacks":     pack(t, good()[1:]),
		"none of the manifests": pack(t, good()[3:]),
		"no index.json":         pack(t, good()[:4]),
		"--name":                pack(t, foreign(small(), "v1")),
		"cut short":             pack(t, good())[:550],
		"not a complete tar":    bytes.Repeat([]byte("text"), 500),
		"compressed":            {0x1f, 0x8b, 8},
	} {
		_, err := check(data, "")
		assert.ErrorContains(t, err, cause)
	}
}

func FuzzCheck(f *testing.F) {
	f.Add(pack(f, foreign(small(), "reg.example/app:v1")))
	f.Add(pack(f, classic(f, `["app:v1"]`)))
	f.Fuzz(func(t *testing.T, data []byte) {
		archive, err := check(data, "")
		if err != nil {
			return
		}
		var ordered bytes.Buffer
		require.NoError(t, archive.Rewrite(&ordered))
		again, err := check(ordered.Bytes(), "")
		require.NoError(t, err)
		require.Equal(t, archive.Images, again.Images)
	})
}
