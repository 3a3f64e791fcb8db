package node_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// These tests run on real sockets, which the gateway needs. They have one peer, so no peer timeout can matter.

// fronted is one peer, and a gateway in front of the cluster's registry. Images are pulled under the gateway's name.
type fronted struct {
	*peer
	front *testregistry.Front
}

func newFront(t *testing.T, behind *testregistry.Registry) *testregistry.Front {
	front := testregistry.NewFront(behind)
	t.Cleanup(front.Close)
	return front
}

func (c *cluster) addFronted(adjust ...func(*node.Config)) fronted {
	front := newFront(c.t, c.up)
	allow := func(cfg *node.Config) { cfg.Upstream.Insecure = append(cfg.Upstream.Insecure, front.Address()) }
	p := c.add(append(adjust, allow)...)
	c.awaitFormed()
	return fronted{p, front}
}

func (f fronted) client(repo, credential string) *testregistry.Client {
	return &testregistry.Client{Address: f.endpoint, Repository: f.front.Prefix() + "/" + repo, Login: credential}
}

func (f fronted) try(credential, reference string) (digest.Digest, error) {
	return f.client("team/app", credential).Pull(f.t.Context(), reference)
}

func (f fronted) pullAs(credential string, want *testregistry.Image) {
	f.t.Helper()
	got, err := f.try(credential, "v1")
	require.NoError(f.t, err)
	require.Equal(f.t, want.Digest, got)
}

// prefetch returns once the image is stored and the credential has its grant.
func (f fronted) prefetch(credential string) {
	f.t.Helper()
	request := api.FetchRequest{Image: f.front.Address() + "/team/app:v1"}
	request.Username, request.Password, _ = strings.Cut(credential, ":")
	_, err := f.api.Fetch(f.t.Context(), request)
	require.NoError(f.t, err)
}

func gatewayPage(status int, contentType, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", contentType)
		w.WriteHeader(status)
		w.(http.Flusher).Flush()
		fmt.Fprint(w, body)
	}
}

// declaring sends a body with its length and these headers.
func declaring(body []byte, headers map[string]string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
		for name, value := range headers {
			w.Header().Set(name, value)
		}
		_, _ = w.Write(body)
	}
}

func hangUp(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func TestAPageIsAnOutageAndChangesNoRecord(t *testing.T) {
	c := newLoopbackCluster(t, 0, replicas(1))
	f := c.addFronted()
	image := c.push("v1", spec{Seed: 1})
	c.up.Restrict("team/app", alice)
	f.prefetch(alice)
	tags := func() string {
		response, err := f.client("team/app", alice).Open(t.Context(), http.MethodGet, "tags/list", nil)
		require.NoError(t, err)
		defer response.Body.Close()
		list, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return string(list)
	}
	require.Contains(t, tags(), "v1")

	notice := []byte(`{"message": "closed"}`)
	manifestHeaders := map[string]string{
		"Content-Type": v1.MediaTypeImageManifest, "Docker-Content-Digest": digest.FromBytes(notice).String(),
	}
	digits := bytes.Repeat([]byte("1"), int(image.Top().Size))
	for name, page := range map[string]http.HandlerFunc{
		"sign-in":            gatewayPage(200, "text/html", "<p>Sign in</p>"),
		"JSON":               gatewayPage(200, "application/json", string(notice)),
		"JSON as a manifest": declaring(notice, manifestHeaders),
		"layer's length":     declaring(make([]byte, image.Largest.Size), nil),
		"manifest's length":  declaring(digits, map[string]string{"Content-Type": image.Top().MediaType}),
		"blocked":            gatewayPage(403, "text/html", "<p>Blocked</p>"),
		"no route":           gatewayPage(404, "text/html", "<p>Not found</p>"),
	} {
		for _, respond := range []http.HandlerFunc{page, hangUp} {
			f.front.Intercept("/", respond)
			for _, credential := range []string{"", bob} {
				for _, repo := range []string{"team/app", "team/other"} {
					assert.Error(t, f.client(repo, credential).Blob(t.Context(), image.Largest.Digest),
						"%s: the layer from %s as %q", name, repo, credential)
					_, err := f.client(repo, credential).Manifest(t.Context(), image.Digest)
					assert.Error(t, err, "%s: the manifest from %s as %q", name, repo, credential)
				}
			}
			f.pullAs(alice, image)
			assert.Contains(t, tags(), "v1", name)
			assert.False(t, c.listed(image).GoneUpstream, name)
		}
	}
}

func TestAPageDoesNotUnlockWhatAnotherRepositoryLeftUnfinished(t *testing.T) {
	c := newLoopbackCluster(t, 0, replicas(1))
	f := c.addFronted()
	layer := c.push("v1", spec{Seed: 1, Layers: []int64{mib}, NoIndex: true}).Largest
	c.up.Restrict("team/app", alice)
	listing := c.push("team/lists-it:v1", spec{Seed: 2, NoIndex: true,
		Listed: []v1.Descriptor{{MediaType: layer.MediaType, Digest: layer.Digest, Size: layer.Size}}})

	gate := c.up.Hold(layer.Digest, mib/2)
	response, err := f.client("team/app", alice).Open(t.Context(), http.MethodGet, "blobs/"+layer.Digest.String(), nil)
	require.NoError(t, err)
	defer response.Body.Close()
	_, err = io.CopyN(io.Discard, response.Body, mib/2)
	require.NoError(t, err)
	f.stop()
	gate.Release()
	f.start()

	f.front.Intercept("/blobs/"+layer.Digest.String(), declaring(make([]byte, layer.Size), nil))
	outsider := f.client("team/lists-it", "")
	_, err = outsider.Manifest(t.Context(), listing.Digest)
	require.NoError(t, err)
	if leaked, err := outsider.Open(t.Context(), http.MethodGet, "blobs/"+layer.Digest.String(), nil); err == nil {
		defer leaked.Body.Close()
		got, _ := io.ReadAll(leaked.Body)
		assert.False(t, bytes.HasPrefix(got, layer.Bytes()[:kib]))
	}
}

func TestAWrongHeadFailsNoPull(t *testing.T) {
	c := newLoopbackCluster(t, 0, replicas(1))
	f := c.addFronted()
	for seed, wrong := range []map[string]string{
		{"Content-Length": "7"}, {"Content-Length": "9000"}, {"Content-Length": "9000000"},
		{"Content-Type": "application/json"}, {"Content-Type": v1.MediaTypeImageManifest},
		{"Docker-Content-Digest": digest.FromString("another").String()},
	} {
		image := c.push("v1", spec{Seed: seed})
		f.front.Intercept("HEAD /v2/team/app/manifests/v1", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", image.Top().MediaType)
			w.Header().Set("Docker-Content-Digest", image.Digest.String())
			declaring(image.Top().Bytes(), wrong)(w, r)
		})
		for range 2 { // new, and then cached
			f.pullAs("", image)
			response, err := f.client("team/app", "").Open(t.Context(), http.MethodGet, "manifests/v1", nil)
			require.NoError(t, err)
			response.Body.Close()
			assert.Equal(t, image.Top().MediaType, response.Header.Get("Content-Type"), wrong)
		}
	}
}

// withHostBefore has the node ask the cluster's registry as a [host], and then the gateway as the server.
func withHostBefore(c *cluster) fronted {
	dir := c.t.TempDir()
	f := c.addFronted(func(cfg *node.Config) { cfg.Runtime.Hosts = dir })
	settings := fmt.Sprintf("server = \"http://%s\"\n[host.\"http://%s\"]\n", f.front.Address(), c.up.Address())
	require.NoError(c.t, os.Mkdir(filepath.Join(dir, "_default"), 0o700))
	require.NoError(c.t, os.WriteFile(filepath.Join(dir, "_default", "hosts.toml"), []byte(settings), 0o600))
	return f
}

func TestAHostRevokesACredentialWhileTheServerDoesNotRespond(t *testing.T) {
	for name, server := range map[string]http.HandlerFunc{
		"down":  hangUp,
		"page":  gatewayPage(200, "text/html", "<p>Welcome</p>"),
		"hangs": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		t.Run(name, func(t *testing.T) {
			c := newLoopbackCluster(t, 0, replicas(1))
			f := withHostBefore(c)
			image := c.push("v1", spec{Seed: 1})
			c.up.Restrict("team/app", alice)
			f.front.Intercept("/", server)
			f.prefetch(alice)

			c.up.Restrict("team/app", bob)
			_, err := f.try(alice, "v1")
			assert.Equal(t, http.StatusUnauthorized, testregistry.StatusOf(err))

			c.up.Close()
			f.front.Intercept("/", hangUp)
			assert.Error(t, f.client("team/app", alice).Blob(t.Context(), image.Largest.Digest), "the grant was not withdrawn")
		})
	}
}

func TestAHostsRefusalOfAnAnonymousCallerChangesNoRecord(t *testing.T) {
	c := newLoopbackCluster(t, 0, replicas(1))
	f := withHostBefore(c)
	image := c.push("v1", spec{Seed: 1})
	f.prefetch("")
	f.front.Intercept("/", hangUp)
	_, err := f.try("", "typo")
	assert.Equal(t, http.StatusNotFound, testregistry.StatusOf(err))
	for _, refusal := range []testregistry.Fault{401, 404} {
		c.up.Fail(refusal)
		f.pullAs("", image)
		assert.False(t, c.listed(image).GoneUpstream)
	}
}

func TestAHostsRateLimitPausesRequestsWhileTheServerHangs(t *testing.T) {
	c := newLoopbackCluster(t, 0, replicas(1))
	f := withHostBefore(c)
	image := c.push("v1", spec{Seed: 1})
	f.prefetch(alice)
	f.front.Intercept("/", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	c.up.Fail(http.StatusTooManyRequests)
	c.await("a pull that does not ask the host", func() bool {
		c.up.ResetCounts()
		f.pullAs(alice, image)
		return c.up.Counts().Requests == 0
	})
}

func TestTheDoctorNamesAPageInTheRegistrysPlace(t *testing.T) {
	f := newLoopbackCluster(t, 0, replicas(1)).addFronted()
	f.front.Intercept("/", gatewayPage(200, "text/html", "<p>Sign in</p>"))
	f.examine(api.FetchRequest{Image: f.front.Address() + "/team/app:v1"}).failOnlyAt(t, api.StepRegistry, "not a registry")
}
