package decompress

import (
	"bytes"
	"compress/gzip"
	"io"
	"slices"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func gzipped(t *testing.T, text string) []byte {
	t.Helper()
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := io.WriteString(w, text)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return out.Bytes()
}

func zstdFrame(t *testing.T, text string) []byte {
	t.Helper()
	w, err := zstd.NewWriter(nil)
	require.NoError(t, err)
	return w.EncodeAll([]byte(text), nil)
}

// frameWithWindow is what 'zstd --long=N' makes of a pipe, with one raw block.
func frameWithWindow(log byte, text string) []byte {
	return append([]byte{0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, byte(len(text))<<3 | 1, 0, 0}, text...)
}

func readAll(data []byte) (string, compression.Compression, error) {
	content, format, err := Open(bytes.NewReader(data))
	if err != nil {
		return "", format, err
	}
	defer content.Close()
	text, err := io.ReadAll(content)
	return string(text), format, err
}

func TestEveryFormIsRead(t *testing.T) {
	skippable := []byte{0x50, 0x2a, 0x4d, 0x18, 4, 0, 0, 0, 1, 2, 3, 4}
	for format, forms := range map[compression.Compression]map[string][]byte{
		compression.None: {"plain": []byte("one two")},
		compression.GZip: {"one member": gzipped(t, "one two"), "two members": slices.Concat(gzipped(t, "one "), gzipped(t, "two"))},
		compression.ZStd: {
			"two frames":         slices.Concat(zstdFrame(t, "one "), zstdFrame(t, "two")),
			"pzstd":              slices.Concat(skippable, zstdFrame(t, "one "), skippable, zstdFrame(t, "two")),
			"the window of k3s":  frameWithWindow(25, "one two"),
			"the largest window": frameWithWindow(27, "one two"),
		},
	} {
		for name, data := range forms {
			text, found, err := readAll(data)
			require.NoError(t, err, name)
			assert.Equal(t, "one two", text, name)
			assert.Equal(t, format, found, name)
		}
	}
}

func TestAWindowPastTheLimitIsRefused(t *testing.T) {
	_, _, err := readAll(frameWithWindow(28, "text"))
	assert.ErrorContains(t, err, "limit of 128 MiB")
}

func TestADamagedTrailerIsAnError(t *testing.T) {
	for _, good := range [][]byte{gzipped(t, "some text"), zstdFrame(t, "some text")} {
		for fromEnd := 1; fromEnd <= 8; fromEnd++ {
			at := len(good) - fromEnd
			flipped := slices.Clone(good)
			flipped[at] ^= 1
			for _, bad := range [][]byte{flipped, good[:at]} {
				_, format, err := readAll(bad)
				assert.ErrorContains(t, err, "damaged or cut short", "%s, %d bytes from the end", format, fromEnd)
			}
		}
	}
}
