package gossip

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const port = 7440

// lab runs peers that only gossip, in fake time.
type lab struct {
	t       *testing.T
	network *memnet.Network
	peers   []*peer
}

type peer struct {
	*Node
	host *memnet.Host
	stop func()
}

// setup describes a peer. The zero value is one on a new host, with the secret "x" and no seeds.
type setup struct {
	host            *memnet.Host
	secret, cluster string
	seeds           []string
}

func inLab(t *testing.T, test func(*testing.T, *lab)) {
	memnet.Bubble(t, func(t *testing.T) {
		l := &lab{t: t, network: memnet.New()}
		t.Cleanup(func() {
			for _, p := range l.peers {
				p.stop()
			}
			time.Sleep(30 * time.Second) // for memberlist's last probes
		})
		test(t, l)
	})
}

func ringOf(t *testing.T, letter string) secret.Ring {
	ring, err := secret.Parse([]byte(strings.Repeat(letter, 32)))
	require.NoError(t, err)
	return ring
}

func (l *lab) start(name string, s setup) *peer {
	if s.host == nil {
		s.host = l.network.AddHost(name, memnet.Link{Latency: 250 * time.Microsecond})
	}
	ctx, cancel := context.WithCancel(context.Background())
	members := membership.New(membership.Config{Name: name, RememberDead: time.Hour})
	n, err := Listen(ctx, Config{
		Name: name, Network: s.host, Bind: netip.AddrPortFrom(s.host.Addr(), port), Advertise: s.host.Addr(),
		Ring: ringOf(l.t, cmp.Or(s.secret, "x")), Members: members, Log: slog.New(slog.DiscardHandler),
		Seeds: func(context.Context) []string { return s.seeds },
	})
	require.NoError(l.t, err)
	n.Update(func(self *membership.Meta) {
		*self = metaOf(s.cluster)
		self.Boot = time.Now().UnixNano()
	})
	require.NoError(l.t, n.Start(ctx))
	p := &peer{Node: n, host: s.host, stop: sync.OnceFunc(func() {
		cancel()
		members.Close()
		n.Close()
	})}
	l.peers = append(l.peers, p)
	return p
}

func metaOf(cluster string) membership.Meta {
	return membership.Meta{
		Protocol: membership.OldestProtocol, Key: make([]byte, ed25519.PublicKeySize), Cluster: membership.ClusterIDOf(cluster),
	}
}

// form starts the peers PREFIX0, PREFIX1 and so on, which join the first, and waits until they are a quiet mesh.
func (l *lab) form(prefix string, size int, s setup) []*peer {
	s.seeds = []string{prefix + "0"}
	var peers []*peer
	for i := range size {
		peers = append(peers, l.start(fmt.Sprint(prefix, i), s))
	}
	l.awaitMesh(time.Minute, peers...)
	time.Sleep(5 * time.Second)
	return peers
}

func (l *lab) await(limit time.Duration, what string, holds func() bool) time.Duration {
	l.t.Helper()
	start := time.Now()
	for !holds() {
		require.Less(l.t, time.Since(start), limit, "still waiting until %s", what)
		time.Sleep(100 * time.Millisecond)
	}
	return time.Since(start)
}

// awaitMesh waits until each of the peers has exactly those peers as its running members.
func (l *lab) awaitMesh(limit time.Duration, peers ...*peer) time.Duration {
	l.t.Helper()
	return l.await(limit, "the peers see exactly each other", func() bool {
		return !slices.ContainsFunc(peers, func(p *peer) bool {
			missing := func(other *peer) bool { return !p.sees(other).State.Live() }
			return p.cfg.Members.Size() != len(peers) || slices.ContainsFunc(peers, missing)
		})
	})
}

func (p *peer) sees(other *peer) membership.Member { return p.cfg.Members.Member(other.cfg.Name) }

func count(peers []*peer, holds func(*peer) bool) int {
	return len(peers) - len(slices.DeleteFunc(slices.Clone(peers), holds))
}

func hostsOf(peers []*peer) (hosts []*memnet.Host) {
	for _, p := range peers {
		hosts = append(hosts, p.host)
	}
	return hosts
}

// connectionsTo listens in place of a stopped peer for a while, and counts the connections that come.
func (l *lab) connectionsTo(p *peer, during time.Duration) int {
	listener, err := p.host.Listen(l.t.Context(), "tcp", p.Address().String())
	require.NoError(l.t, err)
	time.AfterFunc(during, func() { _ = listener.Close() })
	for count := 0; ; count++ {
		conn, err := listener.Accept()
		if err != nil {
			return count
		}
		_ = conn.Close()
	}
}
