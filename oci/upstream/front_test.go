package upstream

import (
	"bytes"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// assertServes confirms a blob, and reads it from the start and from the middle.
func assertServes(t *testing.T, client *Client, repo ref.Repository, blob tr.Blob) {
	t.Helper()
	size, err := client.ConfirmBlob(t.Context(), repo, anonymous, blob.Digest, blob.Size)
	require.NoError(t, err)
	require.Equal(t, blob.Size, size)
	for _, offset := range []int64{0, blob.Size / 2} {
		got, err := readSized(t, client, repo, blob, offset)
		require.NoError(t, err)
		require.True(t, bytes.Equal(blob.Bytes()[offset:], got), "from %d", offset)
	}
}

func readSized(t *testing.T, client *Client, repo ref.Repository, blob tr.Blob, offset int64) ([]byte, error) {
	body, err := client.OpenSizedBlob(t.Context(), repo, anonymous, blob.Digest, blob.Size, offset)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func hang(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func newFront(t *testing.T, up *tr.Registry) *tr.Front {
	front := tr.NewFront(up)
	t.Cleanup(front.Close)
	return front
}
