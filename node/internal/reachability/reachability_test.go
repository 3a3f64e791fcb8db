package reachability

import (
	"context"
	"crypto/ed25519"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
)

const (
	peerTimeout = 400 * time.Millisecond
	blobPort    = 7442
	blob        = "0123456789"
)

var discard = slog.New(slog.DiscardHandler)

// content has one blob. It takes as long to find it as the request's scope says.
type content struct{}

func (content) Source(_ context.Context, request transfer.Request) (transfer.Source, error) {
	delay, _ := time.ParseDuration(request.Scope) // none is no delay
	time.Sleep(delay)
	return content{}, nil
}

func (content) About() transfer.About { return transfer.About{Size: int64(len(blob))} }
func (content) Close()                {}

func (content) Next(_ context.Context, offset int64) ([]byte, error) {
	return []byte(blob[offset:]), nil
}

type testPeer struct {
	name       string
	key        ed25519.PrivateKey
	host       *memnet.Host
	mesh       *mesh.Mesh
	client     *Client
	closeBlobs func()
	stop       func()
}

// cluster is a peer that reads, and the others that it reads from.
type cluster struct {
	t       *testing.T
	network *memnet.Network
	reader  *testPeer
	others  []*testPeer
}

func run(t *testing.T, others int, test func(*testing.T, *cluster)) {
	memnet.Bubble(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(10 * time.Second) }) // memberlist's last probe outlives a peer
		c := &cluster{t: t, network: memnet.New()}
		c.reader = c.add("reader")
		for i := range others {
			c.others = append(c.others, c.add("n"+strconv.Itoa(i)))
		}
		time.Sleep(15 * time.Second)
		require.Len(t, c.reader.mesh.View().Live, others+1)
		test(t, c)
	})
}

func (c *cluster) add(name string) *testPeer {
	_, key, err := ed25519.GenerateKey(nil)
	require.NoError(c.t, err)
	p := &testPeer{name: name, key: key, host: c.network.AddHost(name, memnet.Link{Latency: 250 * time.Microsecond})}
	c.start(p)
	return p
}

func (c *cluster) start(p *testPeer) {
	ring, err := secret.Parse([]byte(strings.Repeat("x", 32)))
	require.NoError(c.t, err)
	m, err := mesh.New(mesh.Config{
		Name: p.name, Listen: ":7440", Key: p.key, Ring: ring, RememberDead: time.Hour, Network: p.host, Log: discard,
		Seeds: func(context.Context) []string { return []string{"reader"} },
	})
	require.NoError(c.t, err)
	client := New(m, peerTimeout, discard)
	closeBlobs := sync.OnceFunc(transfer.Serve(m, content{}, discard).Close)
	require.NoError(c.t, m.Start())
	p.mesh, p.client, p.closeBlobs = m, client, closeBlobs
	p.stop = sync.OnceFunc(func() {
		client.Close()
		closeBlobs()
		m.Close(false)
	})
	c.t.Cleanup(p.stop)
}

// firewall drops what is sent to the blob ports of these peers, or of all.
func (c *cluster) firewall(peers ...*testPeer) (heal func()) {
	rule := memnet.Rule{Port: blobPort}
	for _, p := range peers {
		rule.To = append(rule.To, p.host)
	}
	return c.network.Block(rule)
}

func (c *cluster) read(from *testPeer, request transfer.Request) (time.Duration, error) {
	start := time.Now()
	_, body, err := c.reader.client.Open(c.t.Context(), c.reader.mesh.View().Member(from.name), request)
	if err != nil {
		return time.Since(start), err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	assert.Equal(c.t, blob, string(data))
	return time.Since(start), err
}

func (c *cluster) requireReadable(from *testPeer) {
	c.t.Helper()
	_, err := c.read(from, transfer.Request{})
	require.NoError(c.t, err)
}

func (c *cluster) requireUnreachable(from *testPeer, after time.Duration) {
	c.t.Helper()
	took, err := c.read(from, transfer.Request{})
	require.ErrorIs(c.t, err, ErrUnreachable)
	require.InDelta(c.t, after, took, float64(5*time.Millisecond))
}

func (c *cluster) listed() (names []string) {
	for _, peer := range c.reader.client.Unreachable() {
		names = append(names, peer.Name)
	}
	return names
}

func (c *cluster) requireNothingReportedFor(d time.Duration) {
	c.t.Helper()
	for start := time.Now(); time.Since(start) < d; time.Sleep(20 * time.Millisecond) {
		require.Empty(c.t, c.listed())
		require.False(c.t, c.reader.client.Blocked())
	}
}

func TestAFirewallCostsOneWaitAndIsForgottenWhenItGoes(t *testing.T) {
	for _, connection := range []string{"new", "pooled"} {
		t.Run(connection, func(t *testing.T) {
			run(t, 1, func(t *testing.T, c *cluster) {
				peer := c.others[0]
				if connection == "pooled" {
					c.requireReadable(peer)
				}
				heal := c.firewall()
				c.requireUnreachable(peer, 2*peerTimeout)
				want := []Peer{{Name: "n0", Address: peer.host.Addr().String() + ":7442", Since: time.Now()}}
				for range 3 {
					c.requireUnreachable(peer, 0)
					assert.Equal(t, want, c.reader.client.Unreachable())
					assert.False(t, c.reader.client.Blocked())
					time.Sleep(time.Minute)
					assert.Equal(t, []string{"reader"}, peer.client.UnreachableFrom())
				}

				heal()
				time.Sleep(3 * time.Second)
				assert.Empty(t, c.listed())
				c.requireReadable(peer)
				time.Sleep(reportLifetime)
				assert.Empty(t, peer.client.UnreachableFrom())
			})
		})
	}
}

func TestAHealthyPeerIsNotProbed(t *testing.T) {
	run(t, 1, func(t *testing.T, c *cluster) {
		for range 5 {
			c.requireReadable(c.others[0])
			time.Sleep(2 * time.Second)
		}
		assert.Equal(t, 1, c.others[0].host.Stats(blobPort).Accepted)
	})
}

func TestAPeerThatIsSlowToAnswerIsReachable(t *testing.T) {
	run(t, 1, func(t *testing.T, c *cluster) {
		_, err := c.read(c.others[0], transfer.Request{Scope: "1m"})
		require.NoError(t, err)
		assert.Equal(t, 2, c.others[0].host.Stats(blobPort).Accepted, "one probe is enough")
	})
}

func TestOneFailedDialDoesNotCondemnAPeer(t *testing.T) {
	run(t, 1, func(t *testing.T, c *cluster) {
		c.requireReadable(c.others[0])
		// memnet resumes a dropped dial as soon as the rule goes, so a refusal stands in for the lost SYN.
		time.AfterFunc(peerTimeout/8, func() {
			time.AfterFunc(peerTimeout/2, c.network.Block(memnet.Rule{Port: blobPort, Refuse: true}))
		})
		_, err := c.read(c.others[0], transfer.Request{Scope: "2s"})
		require.NoError(t, err)
	})
}

func TestALateConnectClearsThePeer(t *testing.T) {
	run(t, 1, func(t *testing.T, c *cluster) {
		c.others[0].host.SetLink(memnet.Link{Latency: peerTimeout})
		c.requireUnreachable(c.others[0], 2*peerTimeout)
		time.Sleep(peerTimeout / 2)
		c.others[0].host.SetLink(memnet.Link{})
		c.requireReadable(c.others[0])
	})
}

func TestAnOpenThatIsCancelledEarlyStillFindsTheFirewall(t *testing.T) {
	run(t, 1, func(t *testing.T, c *cluster) {
		c.firewall()
		ctx, cancel := context.WithTimeout(t.Context(), peerTimeout/2)
		defer cancel()
		_, _, err := c.reader.client.Open(ctx, c.reader.mesh.View().Member("n0"), transfer.Request{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		c.requireUnreachable(c.others[0], peerTimeout*3/2)
	})
}

func TestRefusalsCountOnceTheyOutlastAShutdown(t *testing.T) {
	run(t, 2, func(t *testing.T, c *cluster) {
		c.network.Block(memnet.Rule{Port: blobPort, Refuse: true})
		c.requireUnreachable(c.others[0], 0)
		c.requireUnreachable(c.others[1], 0)
		time.Sleep(shutdownTime + 3*time.Second)
		assert.Equal(t, []string{"n0", "n1"}, c.listed())
		assert.True(t, c.reader.client.Blocked())
	})
}

func TestPeersThatStopAreNotReported(t *testing.T) {
	t.Run("shutdown", func(t *testing.T) {
		run(t, 2, func(_ *testing.T, c *cluster) {
			for _, peer := range c.others {
				peer.closeBlobs()
				c.requireUnreachable(peer, 0)
			}
			c.requireNothingReportedFor(shutdownTime - time.Second/2)
			for _, peer := range c.others {
				peer.stop()
			}
			c.requireNothingReportedFor(time.Minute)
		})
	})
	t.Run("loss of power", func(t *testing.T) {
		run(t, 2, func(t *testing.T, c *cluster) {
			for _, peer := range c.others {
				c.network.Isolate(peer.host)
				c.requireUnreachable(peer, 2*peerTimeout)
			}
			c.requireNothingReportedFor(2 * time.Minute)
			c.reader.client.mu.Lock()
			defer c.reader.client.mu.Unlock()
			assert.Empty(t, c.reader.client.failures)
		})
	})
}

func TestARestartedPeerIsForgotten(t *testing.T) {
	run(t, 1, func(t *testing.T, c *cluster) {
		peer := c.others[0]
		c.firewall()
		c.requireUnreachable(peer, 2*peerTimeout)
		peer.stop()
		c.start(peer)
		time.Sleep(15 * time.Second)
		assert.Empty(t, c.listed())
		c.requireUnreachable(peer, 2*peerTimeout)
	})
}

func TestTwoFirewalledPeersDoNotBlockAHealthyMesh(t *testing.T) {
	run(t, 4, func(t *testing.T, c *cluster) {
		c.firewall(c.others[:2]...)
		c.requireUnreachable(c.others[0], 2*peerTimeout)
		c.requireUnreachable(c.others[1], 2*peerTimeout)
		assert.True(t, c.reader.client.Blocked())
		time.Sleep(roundInterval + 10*time.Millisecond)
		assert.False(t, c.reader.client.Blocked())
		time.Sleep(time.Minute)
		assert.False(t, c.reader.client.Blocked())
		assert.Equal(t, []string{"n0", "n1"}, c.listed())
	})
}

func TestAFirewallBetweenAllPeersIsFoundInTheBackground(t *testing.T) {
	run(t, 12, func(t *testing.T, c *cluster) {
		heal := c.firewall()
		c.requireUnreachable(c.others[0], 2*peerTimeout)
		c.requireUnreachable(c.others[1], 2*peerTimeout)
		time.Sleep(roundInterval + 2*peerTimeout)
		assert.LessOrEqual(t, len(c.listed()), 2+2*othersPerRound)
		time.Sleep(10 * time.Second)
		assert.True(t, c.reader.client.Blocked())
		assert.True(t, slices.IsSorted(c.listed()))
		for _, peer := range c.others {
			c.requireUnreachable(peer, 0)
			assert.Empty(t, peer.client.UnreachableFrom(), "the firewall may be the reader's")
		}

		heal()
		time.Sleep(5 * time.Second)
		assert.False(t, c.reader.client.Blocked())
		assert.Empty(t, c.listed())
	})
}
