package node_test

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/requestauth"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestWhoMayReadTheStatusPort(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		ring, err := secret.Load(c.secret)
		require.NoError(t, err)
		fromAfar := func(path, token string) int {
			request := httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil)
			recorder := httptest.NewRecorder()
			request.Header.Set("Authorization", "Bearer "+token)
			c.peers[0].Status().ServeHTTP(recorder, request)
			return recorder.Code
		}
		for _, path := range []string{"/healthz", "/readyz", "/metrics", "/assets/main.js"} {
			assert.Equal(t, http.StatusOK, fromAfar(path, ""), path)
		}
		for _, path := range []string{"/", "/status", "/status/images", "/status/images/recent", "/status/activity", "/v1/pins"} {
			assert.Equal(t, http.StatusUnauthorized, fromAfar(path, "guess"), path)
			assert.Equal(t, http.StatusOK, fromAfar(path, api.Token(ring)), path)
			status, _ := c.peers[0].get(path, http.Header{"Host": {"rebound.example"}})
			assert.Equal(t, http.StatusUnauthorized, status, path)
		}
		status, body := c.peers[0].get("/status", http.Header{})
		assert.Equal(t, http.StatusOK, status)
		assert.Contains(t, body, `"ready":true,"health":"ok"`)
		assert.Contains(t, body, `"problems":[]`)
	})
}

func TestChangesNeedTheSecretAndCannotBeReplayed(t *testing.T) {
	inBubble(t, func(t *testing.T) {
		c := newCluster(t, 1)
		p := c.peers[0]
		ring, err := secret.Load(c.secret)
		require.NoError(t, err)
		other, err := secret.Parse(secret.Generate())
		require.NoError(t, err)
		nonce := func() string {
			var issued requestauth.Nonce
			_, body := p.get(requestauth.NoncePath, http.Header{})
			require.NoError(t, json.Unmarshal([]byte(body), &issued))
			return issued.Nonce
		}
		post := func(nonce string, body []byte) int {
			request := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/v1/pins", bytes.NewReader(body))
			recorder := httptest.NewRecorder()
			request.Header.Set(requestauth.NonceHeader, nonce)
			request.Header.Set("Authorization", "Bearer "+api.Token(ring))
			p.Status().ServeHTTP(recorder, request)
			return recorder.Code
		}
		set := []byte(`{"owner":"cli","pins":[{"image":"nginx"}]}`)
		assert.Equal(t, http.StatusForbidden, post(nonce(), set))
		n := nonce()
		assert.Equal(t, http.StatusForbidden, post(n, requestauth.Encrypt(other, "/v1/pins", n, set)))
		n = nonce()
		assert.Equal(t, http.StatusForbidden, post(n, requestauth.Encrypt(ring, "/v1/drain", n, set)))
		n = nonce()
		encrypted := requestauth.Encrypt(ring, "/v1/pins", n, set)
		assert.Equal(t, http.StatusOK, post(n, encrypted))
		assert.Equal(t, http.StatusForbidden, post(n, encrypted))
		assert.Equal(t, http.StatusForbidden, post(nonce(), encrypted))

		for cause, bad := range map[string]api.PinSet{
			"needs an owner": {Pins: []api.Pin{{Image: "nginx"}}},
			"Not An Image":   {Owner: "cli", Pins: []api.Pin{{Image: "Not An Image"}}},
			"-2 replicas":    {Owner: "cli", Pins: []api.Pin{{Image: "nginx", Copies: -2}}},
			"past the limit": {Owner: "cli", Pins: make([]api.Pin, 20_001)},
		} {
			_, err := p.api.SetPins(t.Context(), bad)
			require.ErrorContains(t, err, cause)
		}
		sets, err := p.api.Pins(t.Context())
		require.NoError(t, err)
		assert.Equal(t, []api.PinSet{{Owner: "cli", Version: 1, Pins: []api.Pin{{Image: "docker.io/library/nginx:latest"}}}}, sets.Sets)
	})
}

func TestABadSettingStopsTheStartWithItsCure(t *testing.T) {
	c := newLoopbackCluster(t, 1)
	running, scratch := c.peers[0].cfg, t.TempDir()
	file := func(name, text string) string {
		path := filepath.Join(scratch, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	for want, spoil := range map[string]func(*node.Config){
		"in use by another kuik-peer;--data-dir": func(cfg *node.Config) { cfg.DataDir = running.DataDir },
		"not a directory;--data-dir":             func(cfg *node.Config) { cfg.DataDir = file("file", "") },
		"format 2;newer release": func(cfg *node.Config) {
			cfg.DataDir = filepath.Dir(file("newer/format", "kuik-mesh data folder, format 2\r\n"))
		},
		"OCI image layout":               func(cfg *node.Config) { cfg.DataDir = filepath.Dir(file("layout/oci-layout", "{}")) },
		"already in use;--mesh-listen":   func(cfg *node.Config) { cfg.MeshListen = c.peers[0].MeshAddress() },
		"--mesh-listen;HOST:PORT":        func(cfg *node.Config) { cfg.MeshListen = "7440" },
		"--advertise-address":            func(cfg *node.Config) { cfg.AdvertiseAddress = "here" },
		"--secret-file;5 characters;32":  func(cfg *node.Config) { cfg.SecretFile = file("short", "short") },
		"--join needs --secret-file":     func(cfg *node.Config) { cfg.SecretFile, cfg.Join = "", []string{"localhost:1"} },
		"--join;HOST:PORT":               func(cfg *node.Config) { cfg.Join = []string{"http://localhost:1"} },
		"--replicas":                     replicas(0),
		"--upstream-connections;1 to 64": func(cfg *node.Config) { cfg.UpstreamConnections = 0 },
		"--max-size;unit":                maxSize(50),
		"--name":                         func(cfg *node.Config) { cfg.Name = "two words" },
		"--platform":                     func(cfg *node.Config) { cfg.Platforms = []string{"//"} },
	} {
		cfg := running
		cfg.Name, cfg.DataDir, cfg.MeshListen = "second", t.TempDir(), "127.0.0.1:0"
		spoil(&cfg)
		_, err := node.Open(cfg)
		for part := range strings.SplitSeq(want, ";") {
			require.ErrorContains(t, err, part)
		}
	}
}
