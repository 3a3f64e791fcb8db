package node_test

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// The golden data directory names a registry that does not exist. Peers reach it only through a proxy of the test's.
const (
	goldenRegistry   = "registry.test"
	goldenCredential = "user:password"
)

// goldenPeer is a mesh of one with a secret of its own.
type goldenPeer struct {
	*node.Peer
	address string
	api     *api.Client
}

func openGoldenPeer(t *testing.T, dir string, proxy http.Handler) goldenPeer {
	t.Helper()
	upstream := httptest.NewServer(proxy)
	t.Cleanup(upstream.Close)
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"} {
		t.Setenv(name, upstream.URL)
	}
	t.Setenv("NO_PROXY", "")
	t.Setenv("no_proxy", "")

	cfg := node.DefaultConfig()
	cfg.Name = "node-1"
	cfg.DataDir = dir
	cfg.MeshListen = "127.0.0.1:0"
	cfg.MaxSize = node.Size{Bytes: 1 << 30}
	cfg.MinFree = node.Size{}
	cfg.Platforms = []string{"linux/amd64"}
	cfg.Expiry = 100 * 365 * 24 * time.Hour // the records keep the date on which they were written
	cfg.Upstream.Insecure = []string{goldenRegistry}
	cfg.Log = slog.New(slog.NewTextHandler(t.Output(), nil))
	opened, err := node.Open(cfg)
	require.NoError(t, err)
	registry, status := httptest.NewServer(opened.Registry()), httptest.NewServer(opened.Status())
	t.Cleanup(registry.Close)
	t.Cleanup(status.Close)
	t.Cleanup(opened.Close)
	ring, err := secret.Load(filepath.Join(dir, "secret"))
	require.NoError(t, err)
	return goldenPeer{Peer: opened, address: registry.Listener.Addr().String(), api: api.NewClient(status.Listener.Addr().String(), ring)}
}

func (p goldenPeer) client(repo, credential string) *testregistry.Client {
	return &testregistry.Client{Address: p.address, Repository: goldenRegistry + "/" + repo, Login: credential}
}

// use pulls the images, which verifies every byte, and describes what the peer served and holds.
func (p goldenPeer) use(t *testing.T) string {
	t.Helper()
	var text strings.Builder
	for _, client := range []*testregistry.Client{p.client("team/public", ""), p.client("team/private", goldenCredential)} {
		pulled, err := client.Pull(t.Context(), "v1")
		require.NoError(t, err, client.Repository)
		response, err := client.Open(t.Context(), http.MethodGet, "tags/list", nil)
		require.NoError(t, err, client.Repository)
		var list struct{ Tags []string }
		require.NoError(t, json.NewDecoder(response.Body).Decode(&list))
		response.Body.Close()
		fmt.Fprintln(&text, "served", client.Repository, pulled, list.Tags)
	}

	var held api.Images
	require.Eventually(t, func() bool {
		var err error
		held, err = p.api.Images(t.Context())
		return err == nil && len(held.Images) == 2 && len(held.Images[0].Holders) == 1 && len(held.Images[1].Holders) == 1
	}, time.Minute, 20*time.Millisecond)
	for _, image := range held.Images {
		fmt.Fprintln(&text, "holds", image.Name, image.Digest, "private:", image.Private, "pinned by:", image.PinnedBy)
	}
	return text.String()
}

// proxyTo sends every request to one address, whatever host it names.
func proxyTo(address string) http.Handler {
	forward := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodConnect {
			forward.ServeHTTP(w, r)
			return
		}
		// The peer tries TLS first. An answer in plain HTTP makes it go on without.
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
		_, _ = buffered.Read(make([]byte, 4096))
		_, _ = io.WriteString(conn, "HTTP/1.1 400 Bad Request\r\n\r\n")
	})
}

func TestGoldenDataDirectoryServesInAnOutage(t *testing.T) {
	dir := golden.Directory(t, "data", func(dir string) {
		up, err := testregistry.Start(testregistry.Options{})
		require.NoError(t, err)
		defer up.Close()
		up.Push("team/public", "v1", testregistry.NewImage(testregistry.Spec{Seed: 1, Layers: []int64{2000, 100}}))
		up.Push("team/private", "v1", testregistry.NewImage(testregistry.Spec{Seed: 2, Layers: []int64{1000}, NoIndex: true}))
		up.Restrict("team/private", goldenCredential)
		p := openGoldenPeer(t, dir, proxyTo(up.Address()))
		defer p.Close()
		_, err = p.api.SetPins(t.Context(), api.PinSet{Owner: "cli", Pins: []api.Pin{{Image: goldenRegistry + "/team/public:v1"}}})
		require.NoError(t, err)
		golden.Equal(t, "served", p.use(t))
	})

	p := openGoldenPeer(t, dir, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }))
	golden.Equal(t, "served", p.use(t))
	for _, credential := range []string{"", "user:wrong"} {
		_, err := p.client("team/private", credential).Pull(t.Context(), "v1")
		assert.Error(t, err, "the private image was served to %q", credential)
	}
}
