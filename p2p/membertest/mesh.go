//go:build e2e

package membertest

import (
	"context"
	"crypto/ed25519"
	"crypto/sha256"
	"fmt"
	"iter"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// Every played member has the default ports, at an address of its own.
const (
	gossipPort = 7440
	callPort   = 7441
	blobPort   = 7442

	capacity = 10 << 30
)

// Config describes the played members and the real peer.
type Config struct {
	// Enter runs work in the played members' network namespace, where all of Subnet is local.
	Enter  func(work func() error) error
	Subnet netip.Prefix
	Ring   secret.Ring
	// Members is how many are played.
	Members      int
	Zones        []string
	Capabilities mesh.Capabilities

	// PeerName and PeerAddress are the real peer's name, and where it gossips.
	PeerName    string
	PeerAddress netip.AddrPort
	// PeerRanksFirst are keys for which no played member comes before the real peer in rendezvous order.
	PeerRanksFirst []string
}

// Mesh is the played members. Register methods with Handle, then call Start. It is safe for concurrent use.
type Mesh struct {
	cfg      Config
	network  namespace
	gossip   *gossiper
	handlers map[string]handler
	answers  answerLog
	// reciprocal is set by Reciprocate.
	reciprocal atomic.Bool
	// connectionsOnly is set by UseConnectionsOnly.
	connectionsOnly atomic.Bool

	mu        sync.Mutex
	random    *rand.Rand
	live      []*Member
	byName    map[string]*Member
	byAddress map[netip.Addr]*Member
	// lastAddress and lastNumber are those of the newest member.
	lastAddress netip.Addr
	lastNumber  int

	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	workers sync.WaitGroup
}

// New makes the members' names and keys.
func New(cfg Config) *Mesh {
	m := &Mesh{
		cfg: cfg, network: namespace{enter: cfg.Enter}, handlers: map[string]handler{}, random: rand.New(rand.NewPCG(1, 1)),
		byName: map[string]*Member{}, byAddress: map[netip.Addr]*Member{}, lastAddress: cfg.Subnet.Addr(),
	}
	m.ctx, m.stop = context.WithCancel(context.Background())
	for range cfg.Members {
		m.add()
	}
	Handle(m, ping, func(context.Context, *Member, struct{}) (struct{}, error) { return struct{}{}, nil })
	return m
}

// Start returns once the real peer can join at Seed and learn of all members there.
func (m *Mesh) Start(ctx context.Context) (err error) {
	if err := m.listenForCalls(); err != nil {
		return err
	}
	m.gossip, err = startGossiper(ctx, m)
	return err
}

// Close stops all members. No other method may be running.
func (m *Mesh) Close() {
	m.stop()
	if m.gossip != nil {
		m.gossip.node.Close()
	}
	m.workers.Wait()
	for _, member := range m.byName {
		member.closeHost()
	}
}

// Go runs work in the background. Close ends its context, and waits for it.
func (m *Mesh) Go(work func(context.Context)) { m.workers.Go(func() { work(m.ctx) }) }

// Seed is an address at which the real peer can join.
func (m *Mesh) Seed() string { return m.gossip.node.Address().String() }

// Members returns the live members, oldest first.
func (m *Mesh) Members() []*Member {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.live)
}

// named returns nil unless that member is live. So does at.
func (m *Mesh) named(name string) *Member {
	m.mu.Lock()
	defer m.mu.Unlock()
	return ifLive(m.byName[name])
}

func (m *Mesh) at(address netip.Addr) *Member {
	m.mu.Lock()
	defer m.mu.Unlock()
	return ifLive(m.byAddress[address.Unmap()])
}

func ifLive(member *Member) *Member {
	if member == nil || member.dead.Load() {
		return nil
	}
	return member
}

// add makes a member that nobody has heard of yet.
func (m *Mesh) add() *Member {
	m.mu.Lock()
	defer m.mu.Unlock()
	name := m.nextName()
	m.lastAddress = m.lastAddress.Next()
	seed := sha256.Sum256([]byte(name))
	member := &Member{
		Name: name, Zone: m.cfg.Zones[len(m.byName)%len(m.cfg.Zones)],
		mesh: m, address: m.lastAddress, key: ed25519.NewKeyFromSeed(seed[:]),
	}
	member.boot.Store(time.Now().UnixNano())
	member.incarnation.Store(1)
	m.live = append(m.live, member)
	m.byName[name] = member
	m.byAddress[member.address] = member
	return member
}

// nextName returns a name as long as those of EKS, since names are much of a member list. The caller holds mu.
func (m *Mesh) nextName() string {
	for {
		m.lastNumber++
		name := fmt.Sprintf("ip-10-0-%06d.eu-west-1.compute.internal", m.lastNumber)
		outranksPeer := func(key string) bool { return rank.First(key, []string{m.cfg.PeerName, name}, 1)[0] == name }
		if !slices.ContainsFunc(m.cfg.PeerRanksFirst, outranksPeer) {
			return name
		}
	}
}

// Join adds a member, and gossips that.
func (m *Mesh) Join() *Member {
	member := m.add()
	m.gossip.spread(aliveType, member.alive())
	return member
}

// Restart gives a member a new process, as an upgrade does, and gossips that.
func (m *Mesh) Restart(member *Member) {
	member.closeHost()
	member.boot.Store(time.Now().UnixNano())
	member.incarnation.Add(1)
	m.gossip.spread(aliveType, member.alive())
}

// Kill silences a member, and gossips its death. The oldest member must stay, because it runs the gossip node.
func (m *Mesh) Kill(member *Member) {
	m.mu.Lock()
	m.live = slices.DeleteFunc(m.live, func(other *Member) bool { return other == member })
	m.mu.Unlock()
	member.dead.Store(true)
	member.closeHost()
	m.gossip.spread(deadType, message{Incarnation: member.incarnation.Load(), Node: member.Name, From: m.gossip.self.Name})
}

// Paced yields the members at a fixed rate, until ctx ends. After a delay it catches up.
func Paced(ctx context.Context, members []*Member, perSecond int) iter.Seq[*Member] {
	return func(yield func(*Member) bool) {
		start := time.Now()
		for i, member := range members {
			due := start.Add(time.Duration(i) * time.Second / time.Duration(perSecond))
			if !Pause(ctx, time.Until(due)) || !yield(member) {
				return
			}
		}
	}
}

// Pause waits, and returns false if ctx ends first.
func Pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Member is one played peer.
type Member struct {
	Name, Zone string

	mesh        *Mesh
	address     netip.Addr
	key         ed25519.PrivateKey
	boot        atomic.Int64
	incarnation atomic.Uint32
	dead        atomic.Bool

	mu   sync.Mutex
	host *host // nil until the member first calls or is called
}

func (p *Member) meta() membership.Meta {
	meta := membership.Meta{
		Key: ed25519.PublicKey(p.key[ed25519.SeedSize:]), Boot: p.boot.Load(), Zone: p.Zone, Platform: "linux/" + runtime.GOARCH,
		CallPort: callPort, BlobPort: blobPort, Capacity: capacity, Room: capacity / 2, Capabilities: p.mesh.cfg.Capabilities, Datagrams: true,
	}
	meta.SetVersions(membership.Versions{Min: membership.OldestProtocol, Max: membership.NewestProtocol})
	return meta
}
