// Package meshtest runs real meshes on an in-memory network, in the fake time of testing/synctest.
package meshtest

import (
	"context"
	"crypto/ed25519"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// The ports of every peer.
const (
	GossipPort = 7440
	CallPort   = 7441
	BlobPort   = 7442
)

// windDown is how long memberlist's last probe may outlive a peer. Any goroutine that is left after it fails the test.
const windDown = 10 * time.Second

// Cluster is the peers of one test.
type Cluster struct {
	Network *memnet.Network
	Peers   []*Peer
	t       *testing.T
}

// Peer is a mesh with its host.
type Peer struct {
	*mesh.Mesh
	Host    *memnet.Host
	closing sync.Once
}

// Run calls test in a synctest bubble, and then closes the peers that it added.
func Run(t *testing.T, test func(*testing.T, *Cluster)) {
	t.Helper()
	memnet.Bubble(t, func(t *testing.T) {
		c := &Cluster{Network: memnet.New(), t: t}
		t.Cleanup(func() {
			for _, p := range c.Peers {
				p.Close(false)
			}
			time.Sleep(windDown)
		})
		test(t, c)
	})
}

// Ring returns a ring with one secret for each letter.
func Ring(t *testing.T, letters string) secret.Ring {
	t.Helper()
	var text strings.Builder
	for _, letter := range letters {
		text.WriteString(strings.Repeat(string(letter), 32) + "\n")
	}
	ring, err := secret.Parse([]byte(text.String()))
	require.NoError(t, err)
	return ring
}

// Add starts a peer with the secret "x" on a new host. It joins the first peer. Each prepare is called before Start, to register handlers.
func (c *Cluster) Add(name string, prepare ...func(*mesh.Mesh)) *Peer {
	c.t.Helper()
	_, key, err := ed25519.GenerateKey(nil)
	require.NoError(c.t, err)
	p := &Peer{Host: c.Network.AddHost(name, memnet.Link{Latency: 250 * time.Microsecond})}
	seeds := []string{name}
	if len(c.Peers) > 0 {
		seeds[0] = c.Peers[0].Name()
	}
	p.Mesh, err = mesh.New(mesh.Config{
		Name: name, Listen: ":7440", Key: key, Ring: Ring(c.t, "x"), RememberDead: time.Hour, Network: p.Host,
		Seeds: func(context.Context) []string { return seeds }, Log: slog.New(slog.DiscardHandler),
	})
	require.NoError(c.t, err)
	c.Peers = append(c.Peers, p)
	for _, register := range prepare {
		register(p.Mesh)
	}
	require.NoError(c.t, p.Start())
	return p
}

// Close is mesh.Close, but may be called again.
func (p *Peer) Close(leave bool) { p.closing.Do(func() { p.Mesh.Close(leave) }) }

// Await returns how long it took for a condition to hold, and fails the test if that is longer than limit.
func (c *Cluster) Await(limit time.Duration, what string, holds func() bool) time.Duration {
	c.t.Helper()
	start := time.Now()
	for !holds() {
		require.Less(c.t, time.Since(start), limit, "still waiting until %s", what)
		time.Sleep(50 * time.Millisecond)
	}
	return time.Since(start)
}

// AwaitMesh waits until each of the peers has exactly those peers as its live members, and suspects none.
func (c *Cluster) AwaitMesh(limit time.Duration, peers ...*Peer) time.Duration {
	c.t.Helper()
	return c.Await(limit, "the peers see exactly each other", func() bool {
		return !slices.ContainsFunc(peers, func(p *Peer) bool {
			view := p.View()
			missing := func(other *Peer) bool { return !view.Member(other.Name()).Responsive() }
			return len(view.Live) != len(peers) || slices.ContainsFunc(peers, missing)
		})
	})
}

// Hosts returns the peers' hosts.
func Hosts(peers ...*Peer) []*memnet.Host {
	var hosts []*memnet.Host
	for _, p := range peers {
		hosts = append(hosts, p.Host)
	}
	return hosts
}
