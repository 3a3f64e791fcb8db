package node_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// The tests in this file run whole peers with their production timeouts, on an in-memory
// network and in the fake time of testing/synctest. Only their data directories are real.

const (
	virtualBlobPort = 7442
	// virtualWindDown is how long memberlist's last probe may outlive a peer. Any goroutine that is left after it fails the test.
	virtualWindDown = 10 * time.Second
)

// virtualCluster is peers and one upstream registry.
type virtualCluster struct {
	t            *testing.T
	lan          *memnet.Network
	upstream     *testregistry.Registry
	upstreamHost *memnet.Host
	peers        []*virtualPeer // those that run
}

type virtualPeer struct {
	*node.Peer
	name     string
	host     *memnet.Host
	endpoint *http.Server
}

// runVirtual calls test in a bubble, once its peers have formed a mesh. They are spread over three zones.
func runVirtual(t *testing.T, size int, link memnet.Link, test func(*testing.T, *virtualCluster)) {
	t.Parallel()
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "secret"), secret.Generate(), 0o600))
	synctest.Test(t, func(t *testing.T) {
		c := &virtualCluster{t: t, lan: memnet.New()}
		c.upstreamHost = c.lan.AddHost("upstream", memnet.Link{Latency: 20 * time.Millisecond, Bandwidth: link.Bandwidth})
		listener, err := c.upstreamHost.Listen(t.Context(), "tcp", "upstream:5000")
		require.NoError(t, err)
		c.upstream, err = testregistry.Start(testregistry.Options{Listener: listener})
		require.NoError(t, err)
		defer func() {
			for _, p := range c.peers {
				p.close()
			}
			c.upstream.Close()
			time.Sleep(virtualWindDown)
		}()
		for i := range size {
			c.add(fmt.Sprint("n", i), fmt.Sprint("zone-", i%3), dir, link)
		}
		c.awaitMesh(c.peers)
		test(t, c)
	})
}

func (c *virtualCluster) add(name, zone, dir string, link memnet.Link) {
	p := &virtualPeer{name: name, host: c.lan.AddHost(name, link)}
	cfg := node.DefaultConfig()
	cfg.Name = name
	cfg.Zone = zone
	cfg.DataDir = filepath.Join(dir, name)
	cfg.SecretFile = filepath.Join(dir, "secret")
	cfg.MaxSize = node.Size{Bytes: 1 << 30}
	cfg.MinFree = node.Size{}
	cfg.Join = []string{"n0"}
	cfg.Upstream.Insecure = []string{c.upstream.Address()}
	cfg.Log = slog.New(slog.NewTextHandler(c.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})).With("on", name)
	cfg.SetNetwork(p.host)
	listener, err := p.host.Listen(c.t.Context(), "tcp", cfg.Listen)
	require.NoError(c.t, err)
	p.Peer, err = node.Open(cfg)
	require.NoError(c.t, err)
	p.endpoint = &http.Server{Handler: p.Registry()}
	go func() { _ = p.endpoint.Serve(listener) }() // it ends with close
	c.peers = append(c.peers, p)
}

func (p *virtualPeer) close() {
	p.Release()
	_ = p.endpoint.Close()
}

// cutPower stops a peer so that the others get no sign of it, not even a closed connection.
func (c *virtualCluster) cutPower(name string) {
	at := slices.IndexFunc(c.peers, func(p *virtualPeer) bool { return p.name == name })
	c.lan.Isolate(c.peers[at].host)
	c.peers[at].close()
	c.peers = slices.Delete(c.peers, at, at+1)
}

func (c *virtualCluster) await(what string, holds func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !holds(); time.Sleep(time.Second) {
		require.True(c.t, time.Now().Before(deadline), "still waiting until %s", what)
	}
}

// awaitMesh waits until each of the peers counts exactly that many as alive.
func (c *virtualCluster) awaitMesh(peers []*virtualPeer) {
	c.t.Helper()
	c.await("the peers see exactly each other", func() bool {
		return !slices.ContainsFunc(peers, func(p *virtualPeer) bool {
			running := slices.DeleteFunc(p.Peers(), func(m api.Peer) bool { return m.State == "dead" })
			unready := func(m api.Peer) bool { return m.State != "alive" || m.Capacity == 0 }
			return len(running) != len(peers) || slices.ContainsFunc(running, unready)
		})
	})
}

func (c *virtualCluster) push(tag string, seed int) *testregistry.Image {
	return c.upstream.Push("team/app", tag, testregistry.NewImage(testregistry.Spec{Seed: seed, Layers: []int64{1 << 20, 256 << 10}}))
}

// pull pulls a tag on all the peers at once, as their runtimes would, and returns how long the slowest took.
func (c *virtualCluster) pull(tag string, want *testregistry.Image, peers ...*virtualPeer) time.Duration {
	start := time.Now()
	var pulls sync.WaitGroup
	for _, p := range peers {
		dial := func(ctx context.Context, _, address string) (net.Conn, error) { return p.host.Dial(ctx, address, nil) }
		client := &testregistry.Client{
			Address: node.DefaultConfig().Listen, Repository: c.upstream.Prefix() + "/team/app",
			HTTP: &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}, Timeout: time.Minute},
		}
		pulls.Go(func() {
			got, err := client.Pull(c.t.Context(), tag)
			assert.NoError(c.t, err, "on %s", p.name)
			assert.Equal(c.t, want.Digest, got, "on %s", p.name)
		})
	}
	pulls.Wait()
	return time.Since(start)
}

// holders returns the peers that have a complete replica, among those that p can reach.
func (c *virtualCluster) holders(p *virtualPeer, image *testregistry.Image) []string {
	request := httptest.NewRequestWithContext(c.t.Context(), http.MethodGet, "http://localhost/status/images", nil)
	request.RemoteAddr = "127.0.0.1:1"
	response := httptest.NewRecorder()
	p.Status().ServeHTTP(response, request)
	require.Equal(c.t, http.StatusOK, response.Code, response.Body.String())
	var listing api.Images
	require.NoError(c.t, json.Unmarshal(response.Body.Bytes(), &listing))
	for _, row := range listing.Images {
		if row.Digest == image.Digest.String() {
			return row.Holders
		}
	}
	return nil
}

// blobBytes is what the running peers have received on connections for blobs.
func (c *virtualCluster) blobBytes() (total int64) {
	for _, p := range c.peers {
		total += p.host.Stats(virtualBlobPort).BytesReceived
	}
	return total
}

func virtualHosts(peers []*virtualPeer) (hosts []*memnet.Host) {
	for _, p := range peers {
		hosts = append(hosts, p.host)
	}
	return hosts
}

func TestVirtualColdRolloutTakesOneCopyFromUpstream(t *testing.T) {
	link := memnet.Link{Latency: 250 * time.Microsecond, Bandwidth: 1 << 20}
	runVirtual(t, 20, link, func(t *testing.T, c *virtualCluster) {
		image := c.push("v1", 1)
		took := c.pull("v1", image, c.peers...)

		assert.Equal(t, image.Size, c.upstream.Counts().BlobBytes)
		assert.InEpsilon(t, image.Size, c.upstreamHost.Stats().BytesSent, 0.1)
		assert.InEpsilon(t, 19*image.Size, c.blobBytes(), 0.1, "every other peer receives the image once")
		oneDownload := time.Duration(image.Size) * time.Second / time.Duration(link.Bandwidth)
		assert.Less(t, took, 6*oneDownload, "without the mesh, upstream's link would take 20 times as long as one download")
		for _, p := range c.peers {
			assert.Less(t, p.host.Stats(virtualBlobPort).BytesSent, 3*image.Size, "%s uploads little more than it downloads", p.name)
		}
	})
}

func TestVirtualRepairWaitsForTheDelayAndNeedsNoUpstream(t *testing.T) {
	runVirtual(t, 20, memnet.Link{Latency: 250 * time.Microsecond}, func(t *testing.T, c *virtualCluster) {
		image := c.push("v1", 1)
		c.pull("v1", image, c.peers[5])
		c.await("there are three replicas", func() bool { return len(c.holders(c.peers[0], image)) == 3 })

		c.lan.Isolate(c.upstreamHost)
		c.cutPower("n5")
		lostAt := time.Now()
		before := c.blobBytes()
		c.awaitMesh(c.peers)
		time.Sleep(time.Until(lostAt.Add(node.DefaultConfig().RepairDelay)))
		assert.Len(t, c.holders(c.peers[0], image), 2)
		assert.Less(t, c.blobBytes()-before, int64(1000), "only idle connections are closed while the peer may still come back")

		c.await("the replica is replaced", func() bool { return len(c.holders(c.peers[0], image)) == 3 })
		assert.Less(t, time.Since(lostAt), 3*time.Minute)
		assert.InEpsilon(t, image.Size, c.blobBytes()-before, 0.1, "one new replica is made")

		c.pull("v1", image, c.peers...)
		assert.Equal(t, image.Size, c.upstream.Counts().BlobBytes)
	})
}

func TestVirtualPartitionServesBothSidesAndHeals(t *testing.T) {
	runVirtual(t, 10, memnet.Link{Latency: 250 * time.Microsecond}, func(t *testing.T, c *virtualCluster) {
		left := c.peers[:4]
		right := c.peers[4:]
		heal := c.lan.Partition(virtualHosts(left), virtualHosts(right))
		c.awaitMesh(left)
		c.awaitMesh(right)

		onBothSides := c.push("both", 1)
		c.pull("both", onBothSides, c.peers...)
		assert.Equal(t, 2*onBothSides.Size, c.upstream.Counts().BlobBytes, "upstream sends one copy to each side")
		onTheRight := c.push("right", 2)
		c.pull("right", onTheRight, right[0])

		c.lan.Isolate(c.upstreamHost)
		heal()
		c.awaitMesh(c.peers)
		c.await("the left side knows all replicas", func() bool { return len(c.holders(left[0], onBothSides)) == len(c.peers) })
		c.pull("right", onTheRight, left...)
	})
}
