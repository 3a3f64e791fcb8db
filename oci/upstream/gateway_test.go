package upstream

import (
	"bytes"
	"fmt"
	"net/http"
	"path"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

func page(status int, contentType, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		w.WriteHeader(status)
		w.(http.Flusher).Flush()
		fmt.Fprint(w, body)
	}
}

// pageOfTheRightLength is as long as whatever it is asked for, and has no ranges.
func pageOfTheRightLength(contentType string, echo bool) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		size := image.Top().Size
		if strings.Contains(r.URL.Path, "/blobs/") {
			size = image.Largest.Size
		}
		if echo {
			w.Header().Set("Docker-Content-Digest", path.Base(r.URL.Path))
		}
		w.Header().Set("Content-Type", contentType)
		w.Header().Set("Content-Length", strconv.FormatInt(size, 10))
		_, _ = w.Write(append([]byte("{}"), bytes.Repeat([]byte(" "), int(size-2))...))
	}
}

func TestAGatewayPageIsAnInvalidResponse(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"HTML":            page(200, "text/html", "<p>Sign in</p>"),
		"long HTML":       page(200, "text/html", strings.Repeat("<p>Sign in</p>", 400_000)),
		"text":            page(200, "text/plain", "Sign in"),
		"JSON":            page(200, "application/json", `{"message": "closed"}`),
		"manifest's type": page(200, image.Top().MediaType, `{}`),
		"empty":           page(200, "application/octet-stream", ""),
		"forbidden":       page(403, "text/html", "<p>Blocked</p>"),
		"not found":       page(404, "application/json", `{"message": "no route"}`),
		"veto":            page(400, "text/html", "<p>Bad request</p>"),
		"right length":    pageOfTheRightLength("application/octet-stream", false),
		"right type too":  pageOfTheRightLength(image.Top().MediaType, false),
		"echoes":          pageOfTheRightLength("text/html", true),
		"file with ranges": func(w http.ResponseWriter, r *http.Request) {
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader("Sign in"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			client, repo := scripted(t, handler)
			ctx, blob := t.Context(), image.Largest
			failures := map[string]error{}
			_, failures["tag"] = client.Resolve(ctx, repo, ann, "v1")
			_, failures["digest"] = client.Resolve(ctx, repo, ann, image.Digest.String())
			_, failures["known digest"] = client.ConfirmManifest(ctx, repo, anonymous, image.Digest, image.Top().Size)
			_, failures["blob"] = client.StatBlob(ctx, repo, anonymous, blob.Digest)
			_, failures["known blob"] = client.ConfirmBlob(ctx, repo, anonymous, blob.Digest, blob.Size)
			_, failures["tags"] = client.Tags(ctx, repo, ann)
			_, failures["referrers"] = client.Referrers(ctx, repo, ann, image.Digest)
			for hostFunc, err := range failures {
				assert.Equal(t, http.StatusBadGateway, oci.StatusOf(err), "%s: %v", hostFunc, err)
			}
			if body, err := client.OpenSizedBlob(ctx, repo, anonymous, blob.Digest, blob.Size, 1); err == nil {
				assert.False(t, body.Evident())
				body.Close()
			}
		})
	}
}

func TestAPageAtTheTokenServiceIsNoRefusal(t *testing.T) {
	for _, status := range []int{200, 403, 404} {
		front := newFront(t, startRegistry(t, tr.Options{}))
		client, repo := newClient(t, Config{Insecure: []string{front.Address()}}), repoAt(front.Address())
		_, err := client.Resolve(t.Context(), repo, ann, "v1")
		require.NoError(t, err)
		front.Intercept("/", page(status, "text/html", "<p>Sign in</p>"))
		_, err = client.Resolve(t.Context(), repo, bob, "v1")
		assert.Equal(t, http.StatusBadGateway, oci.StatusOf(err), "%v", err)
	}
}

func TestAWebServerThatGuardsARegistryMayRefuseWithAPage(t *testing.T) {
	front := newFront(t, startRegistry(t, tr.Options{}))
	front.Intercept("/manifests/", page(403, "text/html", "<p>Forbidden</p>"))
	_, err := newClient(t, Config{Insecure: []string{front.Address()}}).Resolve(t.Context(), repoAt(front.Address()), ann, "v1")
	assert.Equal(t, http.StatusForbidden, oci.StatusOf(err))
}

func TestABlobThatIsAPageIsStillABlob(t *testing.T) {
	for _, paragraphs := range []int{1, 40_000} {
		blob := tr.NewBlob("text/html", []byte(strings.Repeat("<p>Manual</p>", paragraphs)))
		client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blob.Bytes()))
		})
		assertServes(t, client, repo, blob)
	}
}

func TestAFailedHeadFallsBackToGet(t *testing.T) {
	for _, status := range []int{403, 404, 405, 500, 502, 503} {
		front := newFront(t, startRegistry(t, tr.Options{}))
		front.Intercept("HEAD ", page(status, "text/plain", ""))
		client, repo := newClient(t, Config{Insecure: []string{front.Address()}}), repoAt(front.Address())
		_, err := pull(t.Context(), client, repo, anonymous)
		require.NoError(t, err, status)
		assertServes(t, client, repo, image.Largest)
	}
}

func TestConfirmingALayerDoesNotDownloadIt(t *testing.T) {
	for _, quirks := range []tr.Quirk{0, tr.NoDigestHeader, tr.Basic | tr.Redirect | tr.NoBlobHead | tr.NoDigestHeader} {
		up, client, repo := setUp(t, quirks)
		size, err := client.ConfirmBlob(t.Context(), repo, anonymous, image.Largest.Digest, image.Largest.Size)
		require.NoError(t, err)
		assert.Equal(t, image.Largest.Size, size)
		assert.LessOrEqual(t, up.Counts().BlobBytes, int64(1))
	}
}

func TestAProbeNoticesAPage(t *testing.T) {
	client, repo := scripted(t, page(200, "text/html", "<p>Sign in</p>"))
	ways := client.Probe(t.Context(), repo.Registry, time.Minute)
	assert.ErrorContains(t, ways[0].Err, "not a registry")
}
