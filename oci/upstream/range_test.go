package upstream

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

var rangedBlob = bytes.Repeat([]byte("1234567"), 20_000)

func serveRangedBlob(w http.ResponseWriter, r *http.Request) {
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(rangedBlob))
}

func readRange(t *testing.T, c *Client, repo ref.Repository, part Range) (*Body, []byte, error) {
	body, err := c.OpenBlobRange(t.Context(), repo, anonymous, digest.FromBytes(rangedBlob), int64(len(rangedBlob)), part)
	if err != nil {
		return nil, nil, err
	}
	defer body.Close()
	content, err := io.ReadAll(body)
	return body, content, err
}

func TestAHostThatMishandlesABoundedRangeIsAskedForTheRestOfTheBlob(t *testing.T) {
	status := func(code int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }
	}
	instead := func(byteRange string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			r.Header.Set("Range", byteRange)
			serveRangedBlob(w, r)
		}
	}
	for name, mishandle := range map[string]http.HandlerFunc{
		"400": status(400), "416": status(416), "501": status(501), "no Content-Range": status(206),
		"shorter": instead("bytes=100-149"), "longer": instead("bytes=100-"), "earlier": instead("bytes=50-199"), "later": instead("bytes=150-199"),
	} {
		t.Run(name, func(t *testing.T) {
			client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
				if byteRange := r.Header.Get("Range"); byteRange != "" && !strings.HasSuffix(byteRange, "-") {
					mishandle(w, r)
					return
				}
				serveRangedBlob(w, r)
			})
			for _, start := range []int64{0, 100} {
				body, content, err := readRange(t, client, repo, Range{Start: start, End: 200})
				require.NoError(t, err)
				assert.True(t, body.IgnoresRanges())
				assert.True(t, bytes.Equal(rangedBlob[start:], content))
			}
		})
	}
}

func TestAChunkedRangeLeavesItsConnectionReusable(t *testing.T) {
	var clients sync.Map
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		clients.Store(r.RemoteAddr, true)
		w.Header().Set("Content-Range", fmt.Sprintf("bytes 100-199/%d", len(rangedBlob)))
		w.WriteHeader(http.StatusPartialContent)
		_, _ = w.Write(rangedBlob[100:200])
		_ = http.NewResponseController(w).Flush()
		time.Sleep(10 * time.Millisecond) // so that the last chunk arrives by itself
	})
	for range 3 {
		_, content, err := readRange(t, client, repo, Range{Start: 100, End: 200})
		require.NoError(t, err)
		assert.Equal(t, rangedBlob[100:200], content)
	}
	connections := 0
	for range clients.Range {
		connections++
	}
	assert.Equal(t, 1, connections)
}

func TestAnEmptyOrNegativeRangeIsRefused(t *testing.T) {
	client, repo := scripted(t, serveRangedBlob)
	for _, part := range []Range{{Start: -1}, {Start: 5, End: 5}, {Start: 5, End: 4}, {End: -1}} {
		_, _, err := readRange(t, client, repo, part)
		assert.Equal(t, http.StatusRequestedRangeNotSatisfiable, oci.StatusOf(err), part)
	}
}

func TestALaterRangeWaitsOnlyForAShortRetryAfter(t *testing.T) {
	for retryAfter, wantStatus := range map[string]int{"0": 0, "60": http.StatusTooManyRequests} {
		var requests atomic.Int32
		client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
			if requests.Add(1) == 2 {
				w.Header().Set("Retry-After", retryAfter)
				w.WriteHeader(http.StatusTooManyRequests)
				return
			}
			serveRangedBlob(w, r)
		})
		_, _, err := readRange(t, client, repo, Range{End: 100})
		require.NoError(t, err)
		_, _, err = readRange(t, client, repo, Range{Start: 100, End: 200})
		assert.Equal(t, wantStatus, oci.StatusOf(err))
		assert.Equal(t, wantStatus == 0, err == nil)
	}
}

func TestLaterRangesStayWithTheHostThatHasTheBlob(t *testing.T) {
	var asked atomic.Int32
	lacking := script(t, func(w http.ResponseWriter, _ *http.Request) {
		asked.Add(1)
		w.WriteHeader(http.StatusNotFound)
	})
	origin := startRegistry(t, testregistry.Options{})
	var throttled atomic.Bool
	having := script(t, func(w http.ResponseWriter, r *http.Request) {
		if throttled.Load() {
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		serveRangedBlob(w, r)
	})
	client := newClient(t, Config{
		Insecure: []string{origin.Address()},
		Mirrors:  []string{origin.Address() + "=http://" + lacking, origin.Address() + "=http://" + having},
	})
	repo := repoAt(origin.Address())
	var last *Body
	for _, part := range []Range{{End: 100}, {Start: 100, End: 200}, {Start: 200, End: 300, Extra: true}} {
		body, content, err := readRange(t, client, repo, part)
		require.NoError(t, err)
		assert.Equal(t, rangedBlob[part.Start:part.End], content)
		last = body
	}
	assert.EqualValues(t, 1, asked.Load())

	throttled.Store(true)
	_, _, err := readRange(t, client, repo, Range{Start: 300, End: 400, Extra: true})
	assert.Equal(t, http.StatusTooManyRequests, oci.StatusOf(err))
	assert.Zero(t, origin.Counts().Requests, "an extra range does not spill over to the registry")

	throttled.Store(false)
	mirrors, _ := last.Reject()
	assert.Len(t, mirrors, 1)
	_, _, err = readRange(t, client, repo, Range{Start: 300, End: 400})
	require.NoError(t, err)
	assert.NotZero(t, origin.Counts().Requests, "a mirror that sent wrong bytes is tried last")
}

func TestErrorsOfAReusedURLDoNotShowIt(t *testing.T) {
	for _, fault := range []testregistry.Fault{testregistry.Down, http.StatusTooManyRequests} {
		up, client, repo := setUp(t, testregistry.Redirect)
		up.Push("a/b", "", testregistry.NewImage(testregistry.Spec{Shared: []testregistry.Blob{testregistry.NewBlob("", rangedBlob)}}))
		_, _, err := readRange(t, client, repo, Range{End: 100})
		require.NoError(t, err)
		up.Fail(fault)
		_, _, err = readRange(t, client, repo, Range{Start: 100, End: 200, Extra: true})
		require.Error(t, err)
		assert.NotContains(t, err.Error(), testregistry.Signature)
	}
}
