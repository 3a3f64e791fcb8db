package upstream

import (
	"crypto/tls"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

func at(scheme, address string) url.URL { return url.URL{Scheme: scheme, Host: address, Path: "/v2"} }

func withHosts(t *testing.T, hosts ...Host) *Client {
	return newClient(t, Config{Hosts: func(string) []Host { return hosts }})
}

func pemOf(t *testing.T, file string) string {
	text, err := readPEM(file)
	require.NoError(t, err)
	return string(text)
}

func TestTheNodesCAIsFollowedAndCountsForItsHostOnly(t *testing.T) {
	id := newIdentity(t)
	own, other := startRegistry(t, tr.Options{TLS: id.server}), startRegistry(t, tr.Options{TLS: id.server})
	var cas []string
	client := newClient(t, Config{Allowed: []string{own.Address(), other.Address()}, Hosts: func(registry string) []Host {
		if registry != own.Address() {
			return nil
		}
		return []Host{{CAs: cas}}
	}})
	client.node.ttl = 0
	_, err := pull(t.Context(), client, repoAt(own.Address()), anonymous)
	require.ErrorContains(t, err, "certificate")
	cas = []string{pemOf(t, id.certFile)}
	_, err = pull(t.Context(), client, repoAt(own.Address()), anonymous)
	require.NoError(t, err)
	_, err = pull(t.Context(), client, repoAt(other.Address()), anonymous)
	assert.ErrorContains(t, err, "certificate")
}

func TestTheNodesClientCertificateAndSkipVerify(t *testing.T) {
	id := newIdentity(t)
	id.server.ClientAuth = tls.RequireAnyClientCert
	host := Host{URL: at("https", startRegistry(t, tr.Options{TLS: id.server}).Address()), SkipVerify: true}
	_, err := pull(t.Context(), withHosts(t, host), repoAt("registry.example"), anonymous)
	require.Error(t, err)
	key, err := os.ReadFile(id.keyFile)
	require.NoError(t, err)
	host.ClientCerts = []KeyPair{{pemOf(t, id.certFile), string(key)}}
	_, err = pull(t.Context(), withHosts(t, host), repoAt("registry.example"), anonymous)
	assert.NoError(t, err)
}

func TestTheNodesMirrorsAreUsedAsFarAsItTrustsThem(t *testing.T) {
	withoutProxy(t)
	cache, server := startRegistry(t, tr.Options{}), startRegistry(t, tr.Options{})
	cache.Push("hub/a/b", "v0", image)
	cache.Push("hub/a/b", "v1", tr.NewImage(tr.Spec{Seed: 2}))
	cache.Restrict("hub/a/b", annCredential)
	client := withHosts(t,
		Host{URL: at("http", cache.Address()), NoTags: true, Rewrites: []Rewrite{{"(", ""}, {"^z/", "y/"}, {"^a/(.*)", "hub/a/$1"}}},
		Host{URL: at("http", server.Address())})
	got, err := pull(t.Context(), client, repoAt("docker.io"), ann)
	require.NoError(t, err)
	assert.Equal(t, image.Digest, got)
	assert.Zero(t, server.Counts().BlobGets)
	_, err = client.Resolve(t.Context(), repoAt("docker.io"), ann, "missing")
	assert.Equal(t, http.StatusNotFound, oci.StatusOf(err), "the server has the last word, and the registry is never asked")
}

func TestTheNodesPathAndHeaders(t *testing.T) {
	address := script(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "/api/hub/a/b/manifests/v1?ns=docker.io", r.URL.String())
		assert.Equal(t, "blue", r.Header.Get("X-Team"))
		sendManifest(w)
	})
	client := withHosts(t, Host{URL: url.URL{Scheme: "http", Host: address, Path: "/api/hub"}, Header: http.Header{"X-Team": {"blue"}}})
	found, err := client.Resolve(t.Context(), repoAt("docker.io"), anonymous, "v1")
	require.NoError(t, err)
	assert.Equal(t, image.Digest, found.Digest)
}

func TestSettingsForEveryRegistryDoNotOpenLoopback(t *testing.T) {
	up := startRegistry(t, tr.Options{TLS: newIdentity(t).server})
	_, err := pull(t.Context(), withHosts(t, Host{SkipVerify: true}), repoAt(up.Address()), anonymous)
	assert.ErrorContains(t, err, "loopback")
	assert.Zero(t, up.Counts().Requests)
}

func TestRetryOutlastsADropButNotARefusal(t *testing.T) {
	up := startRegistry(t, tr.Options{})
	client, repo := newClient(t, Config{Insecure: []string{up.Address()}, Retry: time.Minute}), repoAt(up.Address())
	gate := up.Hold(image.Largest.Digest, image.Largest.Size/2)
	body, err := client.OpenBlob(t.Context(), repo, anonymous, image.Largest.Digest, 0)
	require.NoError(t, err)
	defer body.Close()
	<-gate.Reached()
	up.Fail(tr.Down)
	gate.Release()
	time.AfterFunc(retryPause, func() { up.Fail(tr.Healthy) })
	content, err := io.ReadAll(body)
	require.NoError(t, err)
	assert.Equal(t, image.Largest.Bytes(), content)

	var asked atomic.Int32
	refusing := script(t, func(w http.ResponseWriter, _ *http.Request) {
		asked.Add(1)
		http.Error(w, "no", http.StatusTooManyRequests)
	})
	client = newClient(t, Config{Retry: time.Minute, Hosts: func(string) []Host { return []Host{{URL: at("http", refusing)}} }})
	_, err = client.OpenBlob(t.Context(), repoAt("registry.example"), anonymous, image.Largest.Digest, 0)
	assert.Equal(t, http.StatusTooManyRequests, oci.StatusOf(err))
	assert.EqualValues(t, 1, asked.Load())

	untrusted := startRegistry(t, tr.Options{TLS: newIdentity(t).server})
	_, err = pull(t.Context(), newClient(t, Config{Allowed: []string{untrusted.Address()}}), repoAt(untrusted.Address()), anonymous)
	assert.True(t, strings.Contains(err.Error(), "certificate") && !linkDown(err), "%v", err)
}
