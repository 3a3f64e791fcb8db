package registries_test

import (
	"bytes"
	"io"
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

const piece = 256 << 10

// rangeReader reads pieces of one layer.
type rangeReader struct {
	t       *testing.T
	client  *registries.Client
	request registries.Request
	layer   testregistry.Blob
}

func newRangeReader(t *testing.T, c *nodetest.Cluster, dockerConfig string) rangeReader {
	layer := testregistry.NewBlob("application/octet-stream", bytes.Repeat([]byte("1234567"), piece*8/7))
	c.Upstream.Push(nodetest.Path, "v1", testregistry.NewImage(testregistry.Spec{Shared: []testregistry.Blob{layer}}))
	client := c.NewRegistries(dockerConfig)
	return rangeReader{t: t, client: client, request: requestAs(client, alice), layer: layer}
}

func (r rangeReader) item() record.Item {
	return record.Item{Digest: r.layer.Digest, Size: r.layer.Size}
}

func pieceAt(n int64) upstream.Range { return upstream.Range{Start: n * piece, End: (n + 1) * piece} }

func extraAt(n int64) upstream.Range {
	return upstream.Range{Start: n * piece, End: (n + 1) * piece, Extra: true}
}

func (r rangeReader) try(part upstream.Range) (*upstream.Body, error) {
	body, result := r.client.OpenRange(r.t.Context(), r.request, r.item(), part)
	if result.Err == nil {
		r.t.Cleanup(func() { body.Close() })
	}
	return body, result.Err
}

func (r rangeReader) open(part upstream.Range) *upstream.Body {
	r.t.Helper()
	body, err := r.try(part)
	require.NoError(r.t, err)
	assert.Equal(r.t, r.layer.Size, body.Size)
	return body
}

func (r rangeReader) finish(body *upstream.Body, start, end int64) {
	r.t.Helper()
	got, err := io.ReadAll(body)
	require.NoError(r.t, err)
	require.NoError(r.t, body.Close())
	require.True(r.t, bytes.Equal(r.layer.Bytes()[start:min(end, r.layer.Size)], got), "%d bytes from %d", len(got), start)
}

func (r rangeReader) read(part upstream.Range) {
	r.t.Helper()
	body := r.open(part)
	assert.False(r.t, body.IgnoresRanges())
	assert.True(r.t, body.Evident())
	r.finish(body, part.Start, part.End)
}

func TestParallelRangesEachHaveAConnectionThatTheNextReuses(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		r := newRangeReader(t, c, "")
		c.Upstream.SetRate(piece)
		for _, first := range []int64{0, 4} {
			bodies := []*upstream.Body{r.open(pieceAt(first)), r.open(extraAt(first + 1)), r.open(extraAt(first + 2)), r.open(extraAt(first + 3))}
			for i, body := range bodies {
				part := pieceAt(first + int64(i))
				r.finish(body, part.Start, part.End)
			}
			if first == 0 {
				assert.GreaterOrEqual(t, c.Upstream.Counts().Connections, 4)
				c.Upstream.ResetCounts()
			}
		}
		counts := c.Upstream.Counts()
		assert.Zero(t, counts.Connections)
		assert.Equal(t, 4, counts.PeakBlobGets)
		assert.Equal(t, r.layer.Size-4*piece, counts.BlobBytes)
	})
}

func TestABodyRunsToTheBlobsEndWhereRangesAreIgnored(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		r := newRangeReader(t, c, "")
		c.Upstream.SetQuirks(testregistry.NoRange)
		for _, part := range []upstream.Range{pieceAt(0), pieceAt(2), extraAt(2), {Start: 5}} {
			body := r.open(part)
			assert.True(t, body.IgnoresRanges())
			r.finish(body, part.Start, r.layer.Size)
		}
		assert.False(t, r.open(upstream.Range{}).IgnoresRanges(), "no range was requested")
	})
}

func TestASignedURLServesFurtherRangesUntilItExpires(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		r := newRangeReader(t, c, "")
		c.Upstream.SetQuirks(testregistry.Redirect)
		c.Upstream.SetURLLifetime(10 * time.Second)
		r.read(pieceAt(0))
		r.read(pieceAt(1))
		r.read(extraAt(2))
		assert.Equal(t, 1, c.Upstream.Counts().Redirects)

		time.Sleep(10 * time.Second)
		r.read(extraAt(3))
		r.read(pieceAt(4))
		assert.Equal(t, 2, c.Upstream.Counts().Redirects)
	})
}

func TestASignedURLVouchesForNobody(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		r := newRangeReader(t, c, "")
		c.Upstream.SetQuirks(testregistry.Redirect)
		c.Upstream.Restrict(nodetest.Path, alice)
		r.read(pieceAt(0))

		for _, caller := range []string{bob, ""} {
			other := r
			other.request = requestAs(r.client, caller)
			_, err := other.try(pieceAt(1))
			assert.Equal(t, http.StatusUnauthorized, oci.StatusOf(err), caller)
		}
		elsewhere := r
		elsewhere.request.Repo.Path = "team/other"
		_, err := elsewhere.try(pieceAt(1))
		assert.Equal(t, http.StatusNotFound, oci.StatusOf(err))

		c.Upstream.Restrict(nodetest.Path, bob)
		_, result := r.client.Confirm(t.Context(), r.request, r.item())
		assert.Equal(t, http.StatusUnauthorized, oci.StatusOf(result.Err))
		r.read(pieceAt(1))
		r.request.Background = true
		_, result = r.client.Confirm(t.Context(), r.request, r.item())
		assert.ErrorIs(t, result.Err, registries.ErrNotRetried, "the storage's response does not undo the rejection")

		r.request.Background = false
		time.Sleep(2 * time.Minute)
		_, err = r.try(pieceAt(2))
		assert.Equal(t, http.StatusUnauthorized, oci.StatusOf(err), "a later download asks the registry")
	})
}

func TestARejectedCredentialIsNotSentForEachRange(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		path := filepath.Join(t.TempDir(), "config.json")
		writeDockerConfig(t, path, bob)
		r := newRangeReader(t, c, path)
		c.Upstream.Restrict(nodetest.Path, bob)
		r.read(pieceAt(0))
		c.Upstream.ResetCounts()
		r.read(pieceAt(1))
		r.read(extraAt(2))
		assert.Equal(t, 2, c.Upstream.Counts().Requests)
	})
}

func TestAFailedExtraRangeIsNotRepeatedAndChangesNothing(t *testing.T) {
	for name, fault := range map[string]testregistry.Fault{"429": http.StatusTooManyRequests, "503": http.StatusServiceUnavailable} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				r := newRangeReader(t, c, "")
				r.read(pieceAt(0))
				patience := r.client.Timeout(nodetest.Registry)
				c.Upstream.ResetCounts()
				c.Upstream.Fail(fault)
				_, err := r.try(extraAt(1))
				assert.Equal(t, int(fault), oci.StatusOf(err))
				assert.Equal(t, 1, c.Upstream.Counts().Requests)
				assert.Empty(t, r.client.Health()[0].Failure)
				assert.Equal(t, patience, r.client.Timeout(nodetest.Registry))

				c.Upstream.Fail(testregistry.Healthy)
				r.request.Optional = true
				r.read(pieceAt(1))
			})
		})
	}
}

func TestOnlyAnOrdinaryRangeIsResumed(t *testing.T) {
	for name, part := range map[string]upstream.Range{"ordinary": pieceAt(1), "extra": extraAt(1)} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				r := newRangeReader(t, c, "")
				c.Upstream.SetQuirks(testregistry.CutOnce)
				if !part.Extra {
					r.read(part)
					assert.EqualValues(t, piece, c.Upstream.Counts().BlobBytes)
					return
				}
				_, err := io.ReadAll(r.open(part))
				assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
				assert.Equal(t, 1, c.Upstream.Counts().BlobGets)
			})
		})
	}
}

func TestExtraRangesYieldTheRegistrysLastConnections(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		r := newRangeReader(t, c, "")
		c.Upstream.SetMaxBlobGets(2)
		c.Upstream.SetRate(piece / 10)
		extra := r.open(extraAt(1))
		r.open(extraAt(2))

		r.read(pieceAt(0))
		_, err := io.ReadAll(extra)
		assert.Equal(t, http.StatusTooManyRequests, oci.StatusOf(err))
		assert.Empty(t, r.client.Health()[0].Failure)
		r.read(extraAt(1))
	})
}

func TestALaterRangeOutlastsAShortOutageAsAResumeDoes(t *testing.T) {
	for name, fault := range map[string]testregistry.Fault{"down": testregistry.Down, "500": http.StatusInternalServerError} {
		t.Run(name, func(t *testing.T) {
			nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
				r := newRangeReader(t, c, "")
				failBriefly := func() {
					c.Upstream.Fail(fault)
					time.AfterFunc(500*time.Millisecond, func() { c.Upstream.Fail(testregistry.Healthy) })
				}
				failBriefly()
				_, err := r.try(pieceAt(1))
				require.Error(t, err, "no download is under way")

				time.Sleep(time.Second)
				r.read(pieceAt(0))
				failBriefly()
				r.read(pieceAt(1))
			})
		})
	}
}
