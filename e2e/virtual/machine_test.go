//go:build e2e && !race

package virtual

import (
	"context"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/node"
)

const (
	pullAddress   = "127.0.0.1:7439"
	statusAddress = "127.0.0.1:7438"

	gossipPort = 7440
	callPort   = 7441
	blobPort   = 7442
)

// machine is one node of the cluster. Its address and data directory outlast a restart of its peer.
type machine struct {
	t     *testing.T
	cfg   node.Config
	host  *memnet.Host
	seeds []string
	// loopback reaches the peer as the machine's runtime does.
	loopback *http.Client

	peer    *node.Peer // nil while none runs
	servers []*http.Server
	// earlierCalls are those that the machine's stopped peers served.
	earlierCalls map[string]int
	// datagramBytes are those of calls on the gossip port, sent and received.
	datagramBytes atomic.Int64
}

func newMachine(t *testing.T, cfg node.Config, host *memnet.Host) *machine {
	dial := func(ctx context.Context, _, address string) (net.Conn, error) { return host.Dial(ctx, address, nil) }
	transport := &http.Transport{DialContext: dial, DisableKeepAlives: true, DisableCompression: true}
	return &machine{t: t, cfg: cfg, host: host, loopback: &http.Client{Transport: transport}, earlierCalls: map[string]int{}}
}

func (m *machine) start() {
	cfg := m.cfg
	cfg.Network = countingHost{m.host, &m.datagramBytes}
	seeds := m.seeds
	cfg.Seeds = func(context.Context) []string { return seeds }
	peer, err := node.Open(cfg)
	if !assert.NoError(m.t, err) {
		return
	}
	m.peer = peer
	m.serve(pullAddress, peer.Registry())
	m.serve(statusAddress, peer.Status())
}

func (m *machine) serve(address string, handler http.Handler) {
	listener, err := m.host.Listen(m.t.Context(), "tcp", address)
	if !assert.NoError(m.t, err) {
		return
	}
	server := &http.Server{Handler: handler}
	m.servers = append(m.servers, server)
	go func() { _ = server.Serve(listener) }() // it ends with Close
}

// leave stops the peer, which tells the mesh.
func (m *machine) leave() { m.stop(m.peer.Close) }

// release stops the peer without telling the mesh, as it does for its successor in an upgrade.
func (m *machine) release() { m.stop(m.peer.Release) }

func (m *machine) stop(how func()) {
	how()
	for _, server := range m.servers {
		_ = server.Close()
	}
	m.earlierCalls = m.calls()
	m.servers = nil
	m.peer = nil
}

// calls counts all that the machine's peers have served, by method.
func (m *machine) calls() map[string]int {
	calls := maps.Clone(m.earlierCalls)
	if m.peer != nil {
		for method, count := range m.peer.CallsServed() {
			calls[method] += count
		}
	}
	return calls
}

// stores looks at the machine's disk, so that it does not depend on what the mesh believes.
func (m *machine) stores(i *image) bool {
	for _, blob := range slices.Concat(i.content.Manifests, i.content.Blobs) {
		if _, err := os.Stat(filepath.Join(m.cfg.DataDir, "blobs", blob.Digest.Algorithm().String(), blob.Digest.Encoded())); err != nil {
			return false
		}
	}
	return true
}
