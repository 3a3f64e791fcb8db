package upstream

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

func TestRoutesAreEqualOnlyIfTheSameHostsAreAskedInTheSameWay(t *testing.T) {
	hosts := func(mirror Host) Config {
		mirror.URL = url.URL{Scheme: "https", Host: "mirror.example", Path: "/v2"}
		return Config{Hosts: func(string) []Host { return []Host{mirror, {}} }}
	}
	seen := map[string]bool{}
	for _, config := range []Config{
		{},
		{Mirrors: []string{"docker.io=other.example"}},
		{Mirrors: []string{"docker.io=other.example/project"}},
		hosts(Host{}),
		hosts(Host{NoTags: true}),
		hosts(Host{Rewrites: []Rewrite{{Pattern: "^a/", Replacement: "c/"}}}),
	} {
		route, portable := newClient(t, config).Route(repoAt("docker.io"))
		again, _ := newClient(t, config).Route(repoAt("docker.io"))
		assert.True(t, portable)
		assert.Equal(t, route, again)
		assert.False(t, seen[route], route)
		seen[route] = true
	}
	for _, config := range []Config{
		{Mirrors: []string{"docker.io=http://127.0.0.1:5000"}},
		{Mirrors: []string{"docker.io=http://localhost:5000"}},
		hosts(Host{Header: http.Header{"Authorization": {"secret"}}}),
	} {
		route, portable := newClient(t, config).Route(repoAt("docker.io"))
		assert.False(t, portable)
		assert.Empty(t, route)
	}
}

func TestANewTokenShowsARevocationThatTheCachedOneHides(t *testing.T) {
	tokenStatus := make(chan int, 1)
	client, repo := scripted(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/token":
			w.WriteHeader(<-tokenStatus)
			_, _ = w.Write([]byte(`{"token": "valid"}`))
		case r.Header.Get("Authorization") == "Bearer valid":
			sendManifest(w)
		default:
			demand(w, `Bearer realm="http://`+r.Host+`/token"`)
		}
	})
	resolveWhenTokenGets := func(status int) error {
		tokenStatus <- status
		_, err := client.ResolveWithNewToken(t.Context(), repo, ann, "v1")
		require.Empty(t, tokenStatus, "no token was requested")
		return err
	}
	require.NoError(t, resolveWhenTokenGets(http.StatusOK))
	assert.NoError(t, resolveWhenTokenGets(http.StatusServiceUnavailable), "the cached token serves while the token service is down")
	assert.Equal(t, http.StatusUnauthorized, oci.StatusOf(resolveWhenTokenGets(http.StatusUnauthorized)))
	assert.Error(t, resolveWhenTokenGets(http.StatusServiceUnavailable), "a refusal drops the cached token")
}
