package tarindex

import (
	"archive/tar"
	"bytes"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// pack gives each regular file its own name as content.
func pack(t *testing.T, headers ...tar.Header) []byte {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, header := range headers {
		content := ""
		if header.Linkname == "" {
			content = header.Name
		}
		header.Size = int64(len(content))
		require.NoError(t, w.WriteHeader(&header))
		_, err := io.WriteString(w, content)
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return out.Bytes()
}

func TestLinksLeadToTheirFile(t *testing.T) {
	data := pack(t,
		tar.Header{Name: "b/soft", Typeflag: tar.TypeSymlink, Linkname: "../c/hard"},
		tar.Header{Name: "./a/file"},
		tar.Header{Name: "./c/hard", Typeflag: tar.TypeLink, Linkname: "./a/file"},
		tar.Header{Name: "loop", Typeflag: tar.TypeSymlink, Linkname: "loop"},
		tar.Header{Name: "dangling", Typeflag: tar.TypeSymlink, Linkname: "../a/file"},
	)
	index, err := Read(bytes.NewReader(data), int64(len(data)))
	require.NoError(t, err)
	for _, name := range []string{"a/file", "./b/soft", "c/hard"} {
		file, found := index.Find(name)
		require.True(t, found, name)
		content, err := io.ReadAll(index.Open(file))
		require.NoError(t, err)
		assert.Equal(t, "./a/file", string(content))
	}
	for _, name := range []string{"loop", "dangling", "absent", ""} {
		_, found := index.Find(name)
		assert.False(t, found, name)
	}
}

func TestACutIsAnErrorOrLeavesTheArchiveUnterminated(t *testing.T) {
	data := pack(t, tar.Header{Name: "first"}, tar.Header{Name: "second"})
	for size := range int64(len(data) - blockSize) {
		index, err := Read(bytes.NewReader(data), size)
		require.True(t, err != nil || !index.Terminated, "cut at %d", size)
	}
	index, err := Read(bytes.NewReader(data), int64(len(data)))
	require.NoError(t, err)
	assert.True(t, index.Terminated)
}
