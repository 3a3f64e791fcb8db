// Package mesh joins peers into a private network: who is alive, calls between
// them, and a DHT that says who has what.
//
// Everything is encrypted, and open only to peers that prove the mesh secret.
// Peers start in any order and find each other again after any outage.
package mesh

import (
	"context"
	"crypto/ed25519"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/libp2p/go-libp2p/core/host"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// Config describes one peer.
type Config struct {
	Name, Zone, Platform string
	// Listen is HOST:PORT for gossip. Calls and blobs take the next two ports,
	// or any free ones when PORT is 0.
	Listen string
	// Advertise is the address that others use. The default is HOST, else that of the first network interface.
	Advertise string
	Key       ed25519.PrivateKey
	Ring      secret.Ring
	Offer     Offer
	// Seeds returns addresses to join, as HOST:PORT. HOST may name several.
	Seeds func(context.Context) []string
	// Known is what KnownAddresses returned before a restart.
	Known []string
	// RememberDead is how long a vanished peer stays in the roster.
	RememberDead time.Duration
	// Held lists the keys that this peer announces in the DHT, newest first.
	Held func() []string
	Log  *slog.Logger
	// Capabilities are the features that this peer has, for as long as it runs.
	Capabilities Capabilities
}

// Offer is the changing part of what a peer tells the others about itself.
type Offer struct {
	// Capacity is the cap on its store, and Room what it can take without giving anything up.
	Capacity, Room int64
	Draining       bool
	// Durable marks a machine that is not taken away at short notice.
	Durable bool
}

// Mesh is this peer's part of the network. Register methods with Handle, then call Start.
type Mesh struct {
	cfg      Config
	log      *slog.Logger
	versions Versions
	identity *identity
	roster   *roster
	host     host.Host
	locator  *locator
	blobs    net.Listener
	handlers map[string]handler
	streams  streamPool
	latency  latency
	calls    chan struct{} // bounds the calls being answered

	keyring *memberlist.Keyring
	socket  *gossipSocket
	gossip  *memberlist.Memberlist
	joins   joinState

	introduced      context.Context
	closeIntroduced context.CancelFunc

	// publishing keeps one broadcast about this peer from cancelling another before it is sent.
	publishing sync.Mutex
	left       bool

	selfMu      sync.Mutex
	self        meta
	selfChanged chan struct{}

	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
}

// New takes the three ports. Nothing is announced until Start.
func New(cfg Config) (_ *Mesh, err error) {
	bind, advertise, err := addresses(cfg.Listen, cfg.Advertise)
	if err != nil {
		return nil, err
	}
	m := &Mesh{
		cfg: cfg, log: cfg.Log, handlers: map[string]handler{}, versions: Versions{Min: oldestProtocol, Max: newestProtocol},
		roster: newRoster(cfg),
		calls:  make(chan struct{}, maxConcurrentCalls), selfChanged: make(chan struct{}, 1),
	}
	m.ctx, m.stop = context.WithCancel(context.Background())
	m.introduced, m.closeIntroduced = context.WithCancel(m.ctx)
	defer func() {
		if err != nil {
			m.Close(false)
		}
	}()
	if m.identity, err = newIdentity(cfg.Key, cfg.Ring); err != nil {
		return nil, err
	}
	taken := func(err error) error {
		return fmt.Errorf("cannot listen for peers on %s and the next two ports: %w; stop what uses them, or choose others with --mesh-listen", cfg.Listen, err)
	}
	if m.socket, err = listenGossip(m.ctx, bind, advertise, m.gossipLog()); err != nil {
		return nil, taken(err)
	}
	callPort, err := m.listenCalls(nextPort(bind, 1), advertise)
	if err != nil {
		return nil, taken(err)
	}
	if m.blobs, err = (&net.ListenConfig{}).Listen(m.ctx, "tcp", nextPort(bind, 2).String()); err != nil {
		return nil, taken(err)
	}
	blobAddress, err := netip.ParseAddrPort(m.blobs.Addr().String())
	if err != nil {
		return nil, err
	}
	m.self = meta{
		Key: m.identity.public, Boot: time.Now().UnixNano(), Capabilities: cfg.Capabilities,
		Zone: cfg.Zone, Platform: cfg.Platform, CallPort: callPort, BlobPort: blobAddress.Port(),
	}.with(cfg.Offer).speaking(m.versions)
	if !m.self.fits() {
		return nil, errLongZone
	}
	m.roster.alive(cfg.Name, m.socket.advertised, m.self)
	if m.locator, err = newLocator(m); err != nil {
		return nil, err
	}
	Handle(m, ping, func(context.Context, Member, struct{}) (struct{}, error) { return struct{}{}, nil })
	m.handleProbes()
	m.handleRetirements()
	return m, nil
}

// Start answers calls and begins to look for the others. It does not wait for them.
func (m *Mesh) Start() error {
	m.host.SetStreamHandler(callProtocol, m.answer)
	if err := m.startGossip(); err != nil {
		return err
	}
	for _, loop := range []func(){m.joinLoop, m.publishLoop, m.linkLoop, m.probeLoop, m.locator.announceLoop} {
		m.workers.Go(loop)
	}
	return nil
}

// Close frees the ports. With leave it first tells the others, so that they need
// not find out; without, a successor can take over unnoticed.
func (m *Mesh) Close(leave bool) {
	if leave && m.gossip != nil {
		m.leave()
	}
	m.stop()
	m.roster.close()
	// Errors are of no use here: everything is being abandoned.
	if m.locator != nil {
		_ = m.locator.dht.Close()
	}
	if m.host != nil {
		_ = m.host.Close()
	}
	m.workers.Wait()
	if m.gossip != nil {
		_ = m.gossip.Shutdown()
	} else if m.socket != nil {
		_ = m.socket.Shutdown()
	}
	if m.blobs != nil {
		_ = m.blobs.Close()
	}
	for range cap(m.calls) { // waits for the calls being answered
		m.calls <- struct{}{}
	}
}

// Name is this peer's name.
func (m *Mesh) Name() string { return m.cfg.Name }

// Zone is this peer's failure domain.
func (m *Mesh) Zone() string { return m.View().Member(m.cfg.Name).Zone }

// Introduced is closed once this peer has met the mesh, or has tried every way it knows of.
func (m *Mesh) Introduced() <-chan struct{} { return m.introduced.Done() }

func (m *Mesh) markIntroduced() {
	m.roster.introduced() // first, so that whoever waits for Introduced sees what is shared
	m.closeIntroduced()
}

// Address is where others can join this peer.
func (m *Mesh) Address() string { return m.socket.advertised.String() }

// View returns the roster as it is now.
func (m *Mesh) View() *View { return m.roster.view() }

// Suspect notes that a peer did not answer. It is passed over until it does.
func (m *Mesh) Suspect(name string) { m.roster.suspect(name, true) }

// KnownAddresses returns where to look for the mesh after a restart.
func (m *Mesh) KnownAddresses() []string { return m.roster.knownAddresses() }

// Ring returns the current secret.
func (m *Mesh) Ring() secret.Ring { return m.identity.current.Load().ring }

// SetRing changes the secret, and cuts off the peers that proved only a retired one.
func (m *Mesh) SetRing(ring secret.Ring) error {
	if err := m.identity.setRing(ring); err != nil {
		return err
	}
	m.closeUnproven()
	return m.setGossipKeys(ring)
}

func nextPort(address netip.AddrPort, step uint16) netip.AddrPort {
	if address.Port() == 0 {
		return address
	}
	return netip.AddrPortFrom(address.Addr(), address.Port()+step)
}

// every calls work at once, then at each interval and whenever wake fires, until the mesh closes.
func (m *Mesh) every(interval time.Duration, work func() (wake <-chan struct{})) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-work():
		case <-ticker.C:
		case <-m.ctx.Done():
			return
		}
	}
}
