package upstream

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostnet "github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

var errWouldConnect = errors.New("the fake dialer would connect")

// resolveTo replaces the dialer with one that opens no socket, and for which every name has this address.
func resolveTo(c *Client, ip string) {
	c.network.guard.dial = func(_ context.Context, address string, permit func(netip.AddrPort) error) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(address)
		if err := permit(netip.MustParseAddrPort(net.JoinHostPort(ip, port))); err != nil {
			return nil, err
		}
		return nil, errWouldConnect
	}
}

func withoutProxy(t *testing.T) {
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"} {
		t.Setenv(name, "")
	}
}

func TestTheGuardChecksResolvedAddresses(t *testing.T) {
	withoutProxy(t)
	const registry = "reg.invalid:5000"
	configured := Config{Insecure: []string{registry}}
	for _, tc := range []struct {
		ip     string
		config Config
		want   string
	}{
		{"192.0.2.1", Config{}, "would connect"},
		{"10.1.2.3", Config{}, "would connect"},
		{"fd12::1", Config{}, "would connect"},
		{"169.254.7.7", configured, "link-local"},
		{"::ffff:169.254.7.7", configured, "link-local"},
		{"64:ff9b::169.254.7.7", configured, "link-local"},
		{"fe80::1%eth0", configured, "link-local"},
		{metadataServices[0].String(), configured, "metadata"},
		{"127.0.0.1", Config{}, "loopback"},
		{"127.9.9.9", Config{}, "loopback"},
		{"::1", Config{}, "loopback"},
		{"0.0.0.0", Config{}, "loopback"},
		{"::", Config{}, "loopback"},
		{"127.0.0.1", Config{Insecure: []string{"reg.invalid:5001", "127.0.0.1"}}, "loopback"},
		{"127.0.0.1", Config{Allowed: []string{"*.invalid:5000"}}, "loopback"},
		{"127.0.0.1", configured, "would connect"},
		{"127.0.0.1", Config{Insecure: []string{"127.0.0.1:5000"}}, "would connect"},
		{"127.0.0.1", Config{Allowed: []string{registry}}, "would connect"},
		{"127.0.0.1", Config{Mirrors: []string{"docker.io=" + registry}}, "would connect"},
	} {
		client := newClient(t, tc.config)
		resolveTo(client, tc.ip)
		_, err := client.Resolve(t.Context(), repoAt(registry), anonymous, "v1")
		assert.ErrorContains(t, err, tc.want, "%s with %+v", tc.ip, tc.config)
		assert.Zero(t, oci.StatusOf(err), "DNS may be at fault, which is an outage and no verdict")
	}
}

func TestAllows(t *testing.T) {
	open := newClient(t, Config{Insecure: []string{"localhost:5000", "169.254.7.7"}})
	strict := newClient(t, Config{Allowed: []string{"index.docker.io", " *.Corp.example ", "a.example:5000"}})
	for _, tc := range []struct {
		client          *Client
		allowed, denied []string
	}{
		{open, []string{"a.example", "10.0.0.1", "localhost:5000"},
			[]string{"localhost", "localhost:7439", "127.0.0.1:5000", "[::1]:1", "169.254.7.7"}},
		{strict, []string{"docker.io", "a.b.corp.example", "a.example:5000"},
			[]string{"a.example", "corp.example", "evilcorp.example", "a.corp.example:1"}},
	} {
		for _, registry := range tc.allowed {
			assert.NoError(t, tc.client.Allows(registry))
		}
		resolveTo(tc.client, "192.0.2.1")
		for _, registry := range tc.denied {
			_, err := tc.client.Tags(t.Context(), repoAt(registry), anonymous)
			assert.Equal(t, http.StatusForbidden, oci.StatusOf(err), registry)
		}
	}
}

func TestARedirectCannotReachALoopbackPortThatWasNotNamed(t *testing.T) {
	up := startRegistry(t, testregistry.Options{Quirks: testregistry.Redirect})
	_, err := pull(t.Context(), newClient(t, Config{Insecure: []string{up.Address()}}), repoAt(up.Address()), anonymous)
	assert.ErrorContains(t, err, up.StorageAddress()+" is on this node's loopback")
	assert.Zero(t, up.Counts().BlobGets)
}

func TestTheRealDialerAsksBeforeItConnects(t *testing.T) {
	up := startRegistry(t, testregistry.Options{})
	refused := errors.New("refused")
	_, err := hostnet.System{}.Dial(t.Context(), up.Address(), func(target netip.AddrPort) error {
		assert.Equal(t, up.Address(), target.String())
		return refused
	})
	require.ErrorIs(t, err, refused)
}
