package upstream

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

func TestEveryRegistryQuirkGivesTheSameImage(t *testing.T) {
	for name, quirks := range map[string]tr.Quirk{
		"none": 0, "basic": tr.Basic, "access token": tr.AccessToken, "redirects": tr.Redirect | tr.RedirectManifests,
		"no digest header": tr.NoDigestHeader, "no manifest HEAD": tr.NoManifestHead, "no blob HEAD": tr.NoBlobHead,
		"cut": tr.CutOnce, "cut, no ranges": tr.CutOnce | tr.NoRange | tr.NoBlobHead, "expiring tokens": tr.ExpiringTokens | tr.CutOnce,
		"like ECR": tr.Basic | tr.Redirect | tr.NoBlobHead | tr.NoDigestHeader,
	} {
		t.Run(name, func(t *testing.T) {
			up, client, repo := setUp(t, quirks)
			up.Restrict("a/b", annCredential)
			got, err := pull(t.Context(), client, repo, ann)
			require.NoError(t, err)
			assert.Equal(t, image.Digest, got)
			for _, refused := range []oci.Credential{anonymous, bob} {
				_, err = client.Resolve(t.Context(), repo, refused, "v1")
				assert.Equal(t, http.StatusUnauthorized, oci.StatusOf(err))
				_, err = client.StatBlob(t.Context(), repo, refused, image.Largest.Digest)
				assert.Equal(t, http.StatusUnauthorized, oci.StatusOf(err))
			}
		})
	}
}

func TestSHA512NestedIndexesAndEmptyBlobs(t *testing.T) {
	up, client, repo := setUp(t, tr.NoManifestHead)
	odd := up.Push("a/b", "v1", tr.NewImage(tr.Spec{Algorithm: digest.SHA512, Nested: true, Attestation: true, Layers: []int64{0, 9}}))
	got, err := pull(t.Context(), client, repo, anonymous)
	require.NoError(t, err)
	assert.Equal(t, odd.Digest, got)
}

func TestResolveSendsNoGet(t *testing.T) {
	up, client, repo := setUp(t, 0)
	got, err := client.Resolve(t.Context(), repo, anonymous, "v1")
	require.NoError(t, err)
	assert.Equal(t, Resolved{Digest: image.Digest, Size: image.Top().Size, MediaType: image.Top().MediaType}, got)
	pinned, err := client.Resolve(t.Context(), repo, anonymous, image.Digest.String())
	require.NoError(t, err)
	assert.Equal(t, got, pinned)
	assert.Zero(t, up.Counts().ManifestGets)
}

func TestBadManifestsAreRefusedAndTheSourceNamed(t *testing.T) {
	for quirks, want := range map[tr.Quirk]int{tr.WrongManifest: 502, tr.WrongManifest | tr.NoManifestHead: 502,
		tr.OversizedManifest: 422, tr.OversizedManifest | tr.NoManifestHead: 422} {
		up, client, repo := setUp(t, quirks)
		_, err := pull(t.Context(), client, repo, anonymous)
		assert.Equal(t, want, oci.StatusOf(err))
		assert.ErrorContains(t, err, up.Address())
	}
	for want, handler := range map[string]http.HandlerFunc{
		"login page": func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<html>Sign in</html>") },
		"limit":      func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 5<<20)) },
		"schema 1": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "application/vnd.docker.distribution.manifest.v1+prettyjws")
			w.Header().Set("Docker-Content-Digest", image.Digest.String())
			if r.Method == http.MethodGet {
				fmt.Fprint(w, `{"schemaVersion": 1}`)
			}
		},
	} {
		client, repo := scripted(t, handler)
		_, err := client.Resolve(t.Context(), repo, anonymous, "v1")
		assert.ErrorContains(t, err, want)
	}
}

func TestAManifestWithNoHeadersAtAll(t *testing.T) {
	client, repo := scripted(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"] = nil
		w.(http.Flusher).Flush()
		_, _ = w.Write(image.Top().Bytes())
	})
	got, err := client.Resolve(t.Context(), repo, anonymous, "v1")
	require.NoError(t, err)
	assert.Equal(t, Resolved{image.Digest, image.Top().Size, v1.MediaTypeImageIndex, image.Top().Bytes()}, got)
}

func TestOpenBlobAtAnyOffset(t *testing.T) {
	blob := image.Largest
	for _, quirks := range []tr.Quirk{0, tr.NoRange} {
		_, client, repo := setUp(t, quirks)
		for _, offset := range []int64{0, 1, blob.Size - 1, blob.Size} {
			body, err := client.OpenBlob(t.Context(), repo, anonymous, blob.Digest, offset)
			require.NoError(t, err)
			got, err := io.ReadAll(body)
			require.NoError(t, err)
			assert.Equal(t, blob.Size, body.Size)
			assert.True(t, slices.Equal(blob.Bytes()[offset:], got), "from %d", offset)
			body.Close()
		}
		_, err := client.OpenBlob(t.Context(), repo, anonymous, blob.Digest, blob.Size+1)
		assert.Equal(t, http.StatusRequestedRangeNotSatisfiable, oci.StatusOf(err))
	}
}

func TestResumingFetchesNoByteTwice(t *testing.T) {
	up, client, repo := setUp(t, tr.CutOnce)
	_, err := readBlob(t.Context(), client, repo, anonymous, image.Largest.Digest, 0)
	require.NoError(t, err)
	assert.Equal(t, image.Largest.Size, up.Counts().BlobBytes)
	assert.Equal(t, 2, up.Counts().BlobGets)
}

func TestResumingGivesUp(t *testing.T) {
	for _, quirks := range []tr.Quirk{tr.ShortBody, tr.ShortBody | tr.NoRange} {
		up, client, repo := setUp(t, quirks)
		got, err := readBlob(t.Context(), client, repo, anonymous, image.Largest.Digest, 0)
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
		assert.ErrorContains(t, err, up.Address())
		assert.Len(t, got, int(image.Largest.Size/2))
		assert.Equal(t, 1+maxResumes, up.Counts().BlobGets)
	}
}

func TestARefusalEndsResumingAtOnce(t *testing.T) {
	up, client, repo := setUp(t, tr.CutOnce)
	body, err := client.OpenBlob(t.Context(), repo, anonymous, image.Largest.Digest, 0)
	require.NoError(t, err)
	defer body.Close()
	up.Fail(http.StatusTooManyRequests)
	up.ResetCounts()
	_, err = io.ReadAll(body)
	assert.Equal(t, http.StatusTooManyRequests, oci.StatusOf(err))
	assert.Equal(t, 1, up.Counts().Requests)
}

func TestAStalledBodyIsResumed(t *testing.T) {
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Range") != "" {
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader("0123456789"))
			return
		}
		w.Header().Set("Content-Length", "10")
		fmt.Fprint(w, "0123")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})
	client.timeouts.stall = 100 * time.Millisecond
	got, err := readBlob(t.Context(), client, repo, anonymous, image.Digest, 0)
	require.NoError(t, err)
	assert.Equal(t, "0123456789", string(got))
}

func TestOddRanges(t *testing.T) {
	for _, tc := range []struct {
		name    string
		answers []string // Content-Range and body
		want    string
	}{
		{"capped", []string{"bytes 2-4/10|234", "bytes 5-7/10|567", "bytes 8-9/10|89"}, "23456789"},
		{"starts early", []string{"bytes 0-9/10|0123456789"}, "23456789"},
		{"starts late", []string{"bytes 5-9/10|56789"}, "when asked from byte 2"},
		{"changes size", []string{"bytes 2-4/10|234", "bytes 5-7/8|567"}, "sends 8 bytes"},
	} {
		var asked atomic.Int32
		client, repo := scripted(t, func(w http.ResponseWriter, _ *http.Request) {
			byteRange, body, _ := strings.Cut(tc.answers[min(int(asked.Add(1)), len(tc.answers))-1], "|")
			w.Header().Set("Content-Range", byteRange)
			w.WriteHeader(http.StatusPartialContent)
			fmt.Fprint(w, body)
		})
		if got, err := readBlob(t.Context(), client, repo, anonymous, image.Digest, 2); err != nil {
			assert.ErrorContains(t, err, tc.want, tc.name)
		} else {
			assert.Equal(t, tc.want, string(got), tc.name)
		}
	}
}

func TestCloseEndsAWaitingRead(t *testing.T) {
	up, client, repo := setUp(t, 0)
	gate := up.Hold(image.Largest.Digest, 0)
	body, err := client.OpenBlob(t.Context(), repo, anonymous, image.Largest.Digest, 0)
	require.NoError(t, err)
	go func() {
		<-gate.Reached()
		body.Close()
	}()
	_, err = io.ReadAll(body)
	assert.ErrorIs(t, err, context.Canceled)
}

func TestListsAreReadToTheirLastPage(t *testing.T) {
	up, client, repo := setUp(t, tr.SmallPages)
	var want []digest.Digest
	for i := range 5 {
		want = append(want, up.Push("a/b", fmt.Sprint("t", i), tr.NewImage(tr.Spec{Seed: i, Layers: []int64{1}, Subject: image})).Digest)
	}
	tags, err := client.Tags(t.Context(), repo, anonymous)
	require.NoError(t, err)
	assert.Equal(t, []string{"t0", "t1", "t2", "t3", "t4", "v1"}, tags)

	body, err := client.Referrers(t.Context(), repo, anonymous, image.Digest)
	require.NoError(t, err)
	var index v1.Index
	require.NoError(t, json.Unmarshal(body, &index))
	var got []digest.Digest
	for _, entry := range index.Manifests {
		got = append(got, entry.Digest)
	}
	assert.ElementsMatch(t, want, got)

	body, err = client.Referrers(t.Context(), repo, anonymous, want[0])
	require.NoError(t, err)
	assert.Contains(t, string(body), `"manifests":[]`)
	up.SetQuirks(tr.NoReferrers)
	_, err = client.Referrers(t.Context(), repo, anonymous, image.Digest)
	assert.Equal(t, http.StatusNotFound, oci.StatusOf(err))
}

func TestLinksNeverLeaveTheRegistry(t *testing.T) {
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("last") {
			fmt.Fprint(w, `{"tags": ["b", "not a tag"]}`)
			return
		}
		w.Header().Set("Link", `<https://inner.invalid/elsewhere?last=a>; rel="next"`)
		fmt.Fprint(w, `{"tags": ["a"]}`)
	})
	tags, err := client.Tags(t.Context(), repo, anonymous)
	require.NoError(t, err)
	assert.Equal(t, []string{"a", "b"}, tags)
}

func TestEndlessListsAreCutOff(t *testing.T) {
	for link, want := range map[string]string{"?same": "leads nowhere", "?page=%d": "limit of 100000 entries"} {
		var page atomic.Int32
		client, repo := scripted(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Link", "<"+strings.Replace(link, "%d", fmt.Sprint(page.Add(1)), 1)+">; rel=next")
			fmt.Fprint(w, `{"tags": [`, strings.Repeat(`"a",`, 20_000), `"a"]}`)
		})
		tags, err := client.Tags(t.Context(), repo, anonymous)
		assert.ErrorContains(t, err, want)
		assert.Empty(t, tags)
	}
}
