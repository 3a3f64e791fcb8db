package upstream

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

// noise is longer than what is read ahead.
var noise = tr.NewImage(tr.Spec{Layers: []int64{3 * readAhead}}).Largest.Bytes()

func encode(format string, data []byte) []byte {
	var out bytes.Buffer
	var w io.WriteCloser
	switch format {
	case "gzip":
		w = gzip.NewWriter(&out)
	case "zstd":
		w, _ = zstd.NewWriter(&out, zstd.WithEncoderConcurrency(1))
	case "deflate":
		w, _ = flate.NewWriter(&out, flate.BestSpeed)
	case "zlib":
		w = zlib.NewWriter(&out)
	}
	_, _ = w.Write(data)
	_ = w.Close()
	return out.Bytes()
}

// waysToSend are how servers frame a body that they call encoded.
func waysToSend(encoding string, sent []byte) map[string]http.HandlerFunc {
	var wasCut atomic.Bool
	return map[string]http.HandlerFunc{
		"with ranges": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", encoding)
			w.Header().Set("Content-Type", "application/octet-stream")
			if r.Header.Get("Range") == "" {
				w.Header().Set("Content-Length", strconv.Itoa(len(sent)))
			}
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(sent))
		},
		"chunked and cut once": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", encoding)
			w.(http.Flusher).Flush()
			if r.Method == http.MethodGet && r.Header.Get("Range") == "" && !wasCut.Swap(true) {
				_, _ = w.Write(sent[:len(sent)/2])
				w.(http.Flusher).Flush()
				panic(http.ErrAbortHandler)
			}
			_, _ = w.Write(sent)
		},
	}
}

func TestBlobsCompressedUnaskedAreDecoded(t *testing.T) {
	for _, format := range []string{"gzip", "zstd", "deflate", "zlib"} {
		for kind, content := range map[string][]byte{
			"config": []byte(`{"os": "linux"}`), "zeros": make([]byte, 1<<20), "noise": noise, "gzip layer": encode("gzip", noise),
		} {
			for way, handler := range waysToSend(strings.Replace(format, "zlib", "deflate", 1), encode(format, content)) {
				t.Run(format+" "+kind+" "+way, func(t *testing.T) {
					client, repo := scripted(t, handler)
					blob := tr.NewBlob("", content)
					assertServes(t, client, repo, blob)
					got, err := readBlob(t.Context(), client, repo, anonymous, blob.Digest, 0)
					require.NoError(t, err)
					assert.True(t, bytes.Equal(content, got), "without a known size")
				})
			}
		}
	}
}

func TestABlobThatIsOnlyCalledEncodedIsLeftAlone(t *testing.T) {
	for kind, content := range map[string][]byte{
		"small layer": encode("gzip", []byte("tar")), "layer": encode("gzip", noise), "not gzip": noise,
	} {
		for way, handler := range waysToSend("gzip", content) {
			t.Run(kind+" "+way, func(t *testing.T) {
				client, repo := scripted(t, handler)
				assertServes(t, client, repo, tr.NewBlob("", content))
			})
		}
	}
}

func TestDocumentsCompressedUnaskedAreDecoded(t *testing.T) {
	for _, format := range []string{"gzip", "zstd", "deflate"} {
		client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
			body := image.Top().Bytes()
			switch {
			case r.URL.Path == "/token":
				body = []byte(`{"token": "good"}`)
			case r.Header.Get("Authorization") != "Bearer good":
				demand(w, fmt.Sprintf(`Bearer realm="http://%s/token"`, r.Host))
				return
			case strings.HasSuffix(r.URL.Path, "/tags/list"):
				body = []byte(`{"tags": ["v1"]}`)
			}
			w.Header().Set("Content-Encoding", format)
			w.Header().Set("Content-Type", image.Top().MediaType)
			w.Header().Set("Docker-Content-Digest", image.Digest.String())
			_, _ = w.Write(encode(format, body))
		})
		got, err := client.Resolve(t.Context(), repo, ann, "v1")
		require.NoError(t, err)
		assert.Equal(t, image.Top().Size, got.Size)
		tags, err := client.Tags(t.Context(), repo, ann)
		require.NoError(t, err)
		assert.Equal(t, []string{"v1"}, tags)
	}
}

func TestDecodingIsBounded(t *testing.T) {
	client, repo := scripted(t, waysToSend("gzip", encode("gzip", make([]byte, 16<<20)))["with ranges"])
	_, err := client.Resolve(t.Context(), repo, anonymous, "v1")
	assert.Equal(t, http.StatusUnprocessableEntity, oci.StatusOf(err))
	got, _ := readSized(t, client, repo, image.Largest, 0)
	assert.Len(t, got, int(image.Largest.Size))
}
