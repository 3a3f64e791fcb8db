package upstream

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

func TestOnlyLargeManifestsWaitForMemoryAndTheyKeepItWhileHeld(t *testing.T) {
	large := fmt.Appendf(nil, `{"schemaVersion":2,"layers":[],"annotations":{"x":%q}}`, strings.Repeat("x", 2*maxSmallManifest))
	var compressed bytes.Buffer
	compressor := gzip.NewWriter(&compressed)
	_, _ = compressor.Write(large)
	require.NoError(t, compressor.Close())

	for name, tc := range map[string]struct {
		header   http.Header
		body     []byte
		reserved int64
	}{
		"with a length": {http.Header{"Content-Length": {strconv.Itoa(len(large))}}, large, int64(len(large))},
		"chunked":       {nil, large, manifest.MaxSize},
		"compressed":    {http.Header{"Content-Encoding": {"gzip"}}, compressed.Bytes(), manifest.MaxSize},
	} {
		t.Run(name, func(t *testing.T) {
			client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
				if strings.HasSuffix(r.URL.Path, "/small") {
					sendManifest(w)
					return
				}
				for name, values := range tc.header {
					w.Header()[name] = values
				}
				_, _ = w.Write(tc.body)
			})
			memory := client.manifestMemory
			require.True(t, memory.TryAcquire(manifestMemory-tc.reserved), "room for one is left")

			holding, release := HoldManifest(t.Context())
			for range 2 { // the second replaces the first
				found, err := client.GetManifest(holding, repo, anonymous, "large")
				require.NoError(t, err)
				assert.Equal(t, large, found.Body)
			}
			assert.False(t, memory.TryAcquire(1))
			_, err := client.GetManifest(t.Context(), repo, anonymous, "small")
			require.NoError(t, err)
			brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			defer cancel()
			_, err = client.GetManifest(brief, repo, anonymous, "large")
			require.ErrorIs(t, err, context.DeadlineExceeded)
			release()

			body, err := client.OpenManifest(t.Context(), repo, anonymous, digest.FromBytes(large))
			require.NoError(t, err)
			assert.False(t, memory.TryAcquire(1))
			require.NoError(t, body.Close())

			_, err = client.GetManifest(t.Context(), repo, anonymous, "large")
			require.NoError(t, err)
			_, err = client.GetManifest(t.Context(), repo, anonymous, digest.FromString("other").String())
			require.Error(t, err)
			assert.True(t, memory.TryAcquire(tc.reserved), "nothing stays reserved without a hold, or after a failure")
		})
	}
}
