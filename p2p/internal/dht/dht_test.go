package dht

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const key = "sha256:ab"

// cluster is peers that share one member list.
type cluster struct {
	t       *testing.T
	network *memnet.Network
	peers   []*testPeer

	mu       sync.Mutex
	members  []Member
	epoch    uint64
	requests map[string]int
	held     map[peer.ID][]string
}

type testPeer struct {
	dht  *DHT
	host *memnet.Host
	id   peer.ID
	stop func()
}

func run(t *testing.T, size int, test func(*testing.T, *cluster)) {
	memnet.Bubble(t, func(t *testing.T) {
		c := &cluster{t: t, network: memnet.New(), requests: map[string]int{}, held: map[peer.ID][]string{}}
		for i := range size {
			c.add(c.network.AddHost(fmt.Sprint("n", i), memnet.Link{Latency: time.Millisecond}))
		}
		test(t, c)
	})
}

// locked calls use with the cluster's lock held.
func locked[T any](c *cluster, use func() T) T {
	c.mu.Lock()
	defer c.mu.Unlock()
	return use()
}

func (c *cluster) change(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.epoch++
}

// newIdentity returns the same keys in each run.
func (c *cluster) newIdentity() *identity.Identity {
	ring, err := secret.Parse([]byte(strings.Repeat("x", 32)))
	require.NoError(c.t, err)
	seed := fmt.Appendf(nil, "%32d", locked(c, func() uint64 { return c.epoch }))
	own, err := identity.New(ed25519.NewKeyFromSeed(seed), ring)
	require.NoError(c.t, err)
	return own
}

func (c *cluster) add(host *memnet.Host) {
	endpoint, err := rpc.Listen(rpc.Config{
		Network: host, Bind: netip.AddrPortFrom(host.Addr(), 7441), Advertise: host.Addr(), Identity: c.newIdentity(),
		OnHandshakeFailed: func(peer.ID) {},
	})
	require.NoError(c.t, err)
	self := endpoint.Self()
	p := &testPeer{host: host, id: self.ID}
	p.dht = New(Config{
		Endpoint: endpoint, Responsive: func(peer.ID) bool { return true },
		Epoch: func() uint64 { return locked(c, func() uint64 { return c.epoch }) },
		Held:  func() []string { return locked(c, func() []string { return c.held[p.id] }) },
		Members: func() []Member {
			members := locked(c, func() []Member { return slices.Clone(c.members) })
			for i := range members {
				members[i].Self = members[i].ID == p.id
			}
			return members
		},
		OnRequest: func(name string) {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.requests[name]++
		},
	})
	c.change(func() { c.members = append(c.members, Member{Target: self}) })
	c.peers = append(c.peers, p)
	endpoint.Start()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { p.dht.Run(ctx) })
	p.stop = func() {
		cancel()
		running.Wait()
		endpoint.Close()
	}
	c.t.Cleanup(p.stop)
}

func (c *cluster) remove(gone ...*testPeer) {
	for _, p := range gone {
		p.stop()
		c.peers = slices.DeleteFunc(c.peers, func(other *testPeer) bool { return other == p })
		c.change(func() { c.members = slices.DeleteFunc(c.members, func(m Member) bool { return m.ID == p.id }) })
	}
}

func (c *cluster) hold(p *testPeer) { c.change(func() { c.held[p.id] = []string{key} }) }

// takeRequests returns those that have been served since it was last called.
func (c *cluster) takeRequests() map[string]int {
	return locked(c, func() map[string]int {
		requests := c.requests
		c.requests = map[string]int{}
		return requests
	})
}

// byDistance returns the peers with key's owners first.
func (c *cluster) byDistance() (peers []*testPeer) {
	for _, m := range c.peers[0].dht.table().closest(pointOf(contentID(key).Hash()), len(c.peers)) {
		peers = append(peers, c.peers[slices.IndexFunc(c.peers, func(p *testPeer) bool { return p.id == m.ID })])
	}
	return peers
}

func (p *testPeer) find(t *testing.T, key string) (ids []peer.ID) {
	p.dht.Find(t.Context(), key, func(id peer.ID) bool {
		ids = append(ids, id)
		return true
	})
	return ids
}

func TestAnnouncingAndFindingTakeOneRequestToEachOwnerAndNothingElseIsSent(t *testing.T) {
	run(t, 12, func(t *testing.T, c *cluster) {
		peers := c.byDistance()
		holder := peers[10]
		c.hold(holder)
		holder.dht.Announce(key)
		time.Sleep(time.Minute)
		holder.dht.Announce(key)
		c.remove(peers[ownerCount])
		time.Sleep(5 * time.Minute)
		assert.Equal(t, ownerCount, c.takeRequests()["dht.ADD_PROVIDER"])

		assert.Equal(t, []peer.ID{holder.id}, peers[11].find(t, key))
		assert.Equal(t, map[string]int{"dht.GET_PROVIDERS": ownerCount}, c.takeRequests())
		assert.Empty(t, peers[11].find(t, "sha256:absent"))
	})
}

func TestAKeyIsRepeatedOnlyToOwnersThatLackIt(t *testing.T) {
	run(t, 8, func(t *testing.T, c *cluster) {
		peers := c.byDistance()
		holder := peers[7]
		c.hold(holder)
		heal := c.network.Isolate(peers[0].host)
		time.Sleep(30 * time.Second)
		assert.Equal(t, map[string]int{"dht.ADD_PROVIDER": ownerCount - 1}, c.takeRequests())
		heal()
		time.Sleep(2 * retryAfter)
		assert.Equal(t, map[string]int{"dht.ADD_PROVIDER": 1}, c.takeRequests(), "to the one that was unreachable")

		c.change(func() {
			c.members[slices.IndexFunc(c.members, func(m Member) bool { return m.ID == peers[1].id })].Boot++
		})
		time.Sleep(2 * reviewInterval)
		assert.Equal(t, map[string]int{"dht.ADD_PROVIDER": 1}, c.takeRequests(), "to the one that has restarted")

		c.remove(peers[:ownerCount]...)
		time.Sleep(2 * reviewInterval)
		assert.Equal(t, []peer.ID{holder.id}, peers[6].find(t, key))
	})
}

func TestOnlyAFewHoldersOfACommonKeyAnnounceItAndOthersTakeOverWhenTheyAreGone(t *testing.T) {
	run(t, 20, func(t *testing.T, c *cluster) {
		peers := c.byDistance()
		for _, p := range slices.Backward(peers) {
			c.hold(p)
			time.Sleep(reviewInterval + tickInterval)
		}
		assert.Equal(t, enoughProviders*ownerCount, c.takeRequests()["dht.ADD_PROVIDER"])
		c.remove(peers[0])
		time.Sleep(2 * reviewInterval)
		assert.Equal(t, map[string]int{"dht.ADD_PROVIDER": enoughProviders}, c.takeRequests())

		c.remove(peers[len(peers)-enoughProviders:]...)
		time.Sleep(2 * reviewInterval)
		assert.True(t, slices.ContainsFunc(peers[5].find(t, key), peers[5].dht.table().has))
	})
}

func TestAnAnnouncementLastsOnlyIfItIsRepeated(t *testing.T) {
	memnet.Bubble(t, func(t *testing.T) {
		// A peer alone is its keys' owner, and once stopped has no timers to run for a day.
		c := &cluster{t: t, network: memnet.New(), held: map[peer.ID][]string{}}
		c.add(c.network.AddHost("alone", memnet.Link{}))
		p := c.peers[0]
		p.stop()
		state := p.dht.send(t.Context(), key, announcement{}, true)
		require.Less(t, time.Until(state.dueAt), announcementLifetime)
		time.Sleep(time.Until(state.dueAt))
		p.dht.send(t.Context(), key, state, false)
		time.Sleep(announcementLifetime - time.Minute)
		assert.Equal(t, []peer.ID{p.id}, p.find(t, key))
		time.Sleep(time.Minute)
		assert.Empty(t, p.find(t, key))
	})
}

func TestTheClosestMembersAreThoseWithTheLeastXOR(t *testing.T) {
	var members []Member
	for i := range 200 {
		members = append(members, Member{Target: rpc.Target{ID: peer.ID(fmt.Sprint(i))}})
	}
	all := newTable(members)
	for i := range 20 {
		to := pointOf(fmt.Append(nil, "key", i))
		distance := func(m Member) []byte {
			p := pointOf([]byte(m.ID))
			for i := range p {
				p[i] ^= to[i]
			}
			return p[:]
		}
		slices.SortFunc(members, func(a, b Member) int { return bytes.Compare(distance(a), distance(b)) })
		require.Equal(t, members[:i], all.closest(to, i))
	}
}

func TestTheStoreKeepsTheNewestProvidersOfAKeyOnceEach(t *testing.T) {
	store := newProviderStore()
	for i := range 2 * maxProvidersPerKey {
		store.add(point{}, peer.ID(fmt.Sprint(i)))
		store.add(point{}, peer.ID(fmt.Sprint(i)))
	}
	ids := store.get(point{})
	require.Len(t, ids, maxProvidersPerKey)
	assert.EqualValues(t, fmt.Sprint(maxProvidersPerKey), ids[maxProvidersPerKey-1])
}

func TestTheOldestPendingKeysAreDropped(t *testing.T) {
	d := &DHT{wake: make(chan struct{}, 1)}
	for i := range maxPending + 1 {
		d.Announce(fmt.Sprint(i))
	}
	keys := d.takePending()
	require.Len(t, keys, maxPending)
	assert.Equal(t, "1", keys[0])
}
