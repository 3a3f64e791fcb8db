// Package nodetest runs real peers and a real registry on an in-memory network, in the fake time of testing/synctest.
//
// Unlike package node, it exposes each component of a peer, so that a package's tests can call it directly.
// It imports all those packages, so such tests are in external test packages.
package nodetest

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci/login"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	// Registry is the address of a Cluster's upstream.
	Registry = "registry.example:5000"
	// Path is the name upstream of the repository that Push and Pull use.
	Path = "team/app"
	// Repo is the full name of that repository.
	Repo = Registry + "/" + Path
	// Platform is that of every peer, unless its Options say otherwise.
	Platform = "linux/amd64"

	// windDown is how long memberlist's last probe may outlive a peer. Any goroutine that is left after it fails the test.
	windDown   = 10 * time.Second
	awaitLimit = time.Minute
)

// Cluster is the peers and the registry of one test.
type Cluster struct {
	Network  *memnet.Network
	Upstream *testregistry.Registry
	// UpstreamHost is where Upstream runs.
	UpstreamHost *memnet.Host
	Peers        []*Peer
	t            *testing.T
}

// Run calls test in a synctest bubble, and then stops all that it started.
func Run(t *testing.T, test func(*testing.T, *Cluster)) {
	t.Helper()
	// The machine's proxy does not exist on the in-memory network.
	t.Setenv("NO_PROXY", "*")
	t.Setenv("no_proxy", "*")
	memnet.Bubble(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(windDown) })
		c := &Cluster{Network: memnet.New(), t: t}
		host := c.addHost("registry.example")
		c.UpstreamHost = host
		listener, err := host.Listen(t.Context(), "tcp", Registry)
		require.NoError(t, err)
		storage, err := host.Listen(t.Context(), "tcp", "registry.example:5001")
		require.NoError(t, err)
		c.Upstream, err = testregistry.Start(testregistry.Options{Listener: listener, StorageListener: storage})
		require.NoError(t, err)
		t.Cleanup(c.Upstream.Close)
		test(t, c)
	})
}

func (c *Cluster) addHost(name string) *memnet.Host {
	return c.Network.AddHost(name, memnet.Link{Latency: 250 * time.Microsecond})
}

// Await waits until a condition holds, and fails the test after a minute.
func (c *Cluster) Await(what string, holds func() bool) {
	c.t.Helper()
	for start := time.Now(); !holds(); time.Sleep(50 * time.Millisecond) {
		require.Less(c.t, time.Since(start), awaitLimit, "still waiting until %s", what)
	}
}

// NewRegistries returns a client for Upstream that belongs to no peer. dockerConfig is the path of its own credentials, or empty.
func (c *Cluster) NewRegistries(dockerConfig string) *registries.Client {
	c.t.Helper()
	return c.newRegistries(c.addHost("client"), dockerConfig, metrics.New())
}

func (c *Cluster) newRegistries(host *memnet.Host, dockerConfig string, m *metrics.Metrics) *registries.Client {
	c.t.Helper()
	keychain, err := login.New(login.Config{DockerConfig: dockerConfig})
	require.NoError(c.t, err)
	client, err := upstream.New(upstream.Config{Insecure: []string{Registry}, Allowed: []string{Registry}, Network: host})
	require.NoError(c.t, err)
	c.t.Cleanup(client.Close)
	return registries.New(client, keychain, m)
}

// Ring returns the secret of every peer.
func Ring(t *testing.T) secret.Ring {
	t.Helper()
	ring, err := secret.Parse([]byte(strings.Repeat("x", 32)))
	require.NoError(t, err)
	return ring
}
