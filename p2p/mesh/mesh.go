// Package mesh joins peers into a private network: a list of who is alive, calls
// between them, and a DHT that says who has what. It wires together the packages under p2p/internal.
//
// Everything is encrypted, and open only to peers that have the mesh secret.
// Peers start in any order and find each other again after any outage.
package mesh

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/dht"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/gossip"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// Config describes one peer.
type Config struct {
	Name, Zone, Platform string
	// ClusterID keeps this peer apart from those that have another, even with the same secret. A peer with none joins any.
	ClusterID string
	// Listen is HOST:PORT for gossip. Calls and blobs use the next two ports,
	// or any free ones when PORT is 0.
	Listen string
	// Advertise is the address that others use. The default is HOST, else that of the first network interface.
	Advertise string
	Key       ed25519.PrivateKey
	Ring      secret.Ring
	Offer     Offer
	// Seeds returns addresses to join, as HOST:PORT. HOST may resolve to several.
	Seeds func(context.Context) []string
	// Known is what KnownAddresses returned before a restart.
	Known []string
	// RememberDead is how long a vanished peer stays in the member list.
	RememberDead time.Duration
	// Held lists the keys that this peer announces in the DHT, newest first.
	Held func() []string
	Log  *slog.Logger
	// Capabilities are the features that this peer has, for as long as it runs.
	Capabilities Capabilities
	// Network replaces the operating system's network, in this module's tests. Leave it nil otherwise.
	Network network.Network
}

// Offer is the changing part of what a peer tells the others about itself.
type Offer struct {
	// Capacity is the limit of its store, and Room is what it can add without evicting anything.
	Capacity, Room int64
	Draining       bool
	// Durable marks a machine that is not taken away at short notice.
	Durable bool
}

// Mesh is this peer's part of the network. Register methods with Handle, then call Start.
type Mesh struct {
	cfg      Config
	identity *identity.Identity
	members  *membership.List
	gossip   *gossip.Node
	calls    *rpc.Endpoint
	router   *dht.DHT
	blobs    net.Listener
	served   callCounter
	linked   neighbourhood

	view     atomic.Pointer[View]
	updating sync.Mutex // held while the next view is made

	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	workers sync.WaitGroup
}

// New binds the three ports. Nothing is sent until Start.
func New(cfg Config) (*Mesh, error) {
	if cfg.Network == nil {
		cfg.Network = network.System{}
	}
	members := membership.New(membership.Config{
		Name: cfg.Name, Capabilities: cfg.Capabilities, Known: cfg.Known, RememberDead: cfg.RememberDead,
	})
	m := &Mesh{cfg: cfg, members: members}
	m.view.Store(new(View).next(members.TakeChanges()))
	m.ctx, m.stop = context.WithCancel(context.Background())
	if err := m.open(); err != nil {
		m.Close(false)
		return nil, err
	}
	Handle(m, ping, func(context.Context, Member, struct{}) (struct{}, error) { return struct{}{}, nil })
	m.handleProbes()
	m.handleRetirements()
	return m, nil
}

func (m *Mesh) open() error {
	cfg := m.cfg
	bind, advertise, err := gossip.Addresses(cfg.Network, cfg.Listen, cfg.Advertise)
	if err != nil {
		return err
	}
	m.identity, err = identity.New(cfg.Key, cfg.Ring)
	if err != nil {
		return err
	}
	if err := m.listen(bind, advertise); err != nil {
		const cure = "stop what uses them, or choose others with --mesh-listen"
		return fmt.Errorf("cannot listen for peers on %s and the next two ports: %w; %s", cfg.Listen, err, cure)
	}
	m.gossip.Update(func(self *membership.Meta) {
		*self = membership.Meta{
			Key: m.identity.Public, Boot: time.Now().UnixNano(), Capabilities: cfg.Capabilities, Cluster: membership.ClusterIDOf(cfg.ClusterID),
			Platform: cfg.Platform, CallPort: m.calls.Port(), BlobPort: network.PortOf(m.blobs), Datagrams: true,
		}
		self.SetVersions(Versions{Min: membership.OldestProtocol, Max: membership.NewestProtocol})
	})
	m.SetOffer(cfg.Offer)
	if err := m.SetZone(cfg.Zone); err != nil {
		return err
	}
	m.router = m.newRouter()
	return nil
}

func (m *Mesh) listen(bind netip.AddrPort, advertise netip.Addr) (err error) {
	cfg := m.cfg
	m.gossip, err = gossip.Listen(m.ctx, gossip.Config{
		Name: cfg.Name, Network: cfg.Network, Bind: bind, Advertise: advertise,
		Ring: cfg.Ring, Members: m.members, Seeds: cfg.Seeds, Log: cfg.Log,
	})
	if err != nil {
		return err
	}
	m.calls, err = rpc.Listen(rpc.Config{
		Network: cfg.Network, Bind: nextPort(bind, 1), Advertise: advertise,
		Identity: m.identity, Datagrams: datagramLink{m}, OnOtherSecret: m.gossip.ReportOtherSecret,
		OnHandshakeFailed: func(id peer.ID) { m.Suspect(m.View().memberByID(id).Name) },
	})
	if err != nil {
		return err
	}
	m.gossip.HandleDatagrams(m.calls.ReceiveDatagram)
	m.blobs, err = cfg.Network.Listen(m.ctx, "tcp", nextPort(bind, 2).String())
	return err
}

func nextPort(address netip.AddrPort, step uint16) netip.AddrPort {
	if address.Port() == 0 {
		return address
	}
	return netip.AddrPortFrom(address.Addr(), address.Port()+step)
}

// Start serves calls and begins to look for the other peers. It does not wait for them.
func (m *Mesh) Start() error {
	m.calls.Start()
	if err := m.gossip.Start(m.ctx); err != nil {
		return err
	}
	for _, run := range []func(context.Context){m.maintainConnections, m.recheckSuspects, m.router.Run} {
		m.workers.Go(func() { run(m.ctx) })
	}
	return nil
}

// Close frees the ports. With leave, it first tells the others, so that they need not
// detect a failure. Without it, a successor can take over before they notice.
func (m *Mesh) Close(leave bool) {
	if leave {
		m.gossip.Leave()
	}
	m.stop()
	m.members.Close()
	// Parts are nil if New failed. Nothing can be done about an error at this point.
	if m.calls != nil {
		m.calls.Close()
	}
	m.workers.Wait()
	if m.gossip != nil {
		m.gossip.Close()
	}
	if m.blobs != nil {
		_ = m.blobs.Close()
	}
}

// Name is this peer's name.
func (m *Mesh) Name() string { return m.cfg.Name }

// Address is where others can join this peer.
func (m *Mesh) Address() string { return m.gossip.Address().String() }

// Zone is this peer's failure domain.
func (m *Mesh) Zone() string { return m.View().Member(m.cfg.Name).Zone }

// SetZone moves this peer to another failure domain.
func (m *Mesh) SetZone(zone string) (err error) {
	m.gossip.Update(func(self *membership.Meta) { err = self.SetZone(zone) })
	return err
}

// SetOffer changes what the others are told. This peer's own view changes at once.
func (m *Mesh) SetOffer(offer Offer) {
	m.gossip.Update(func(self *membership.Meta) {
		self.Capacity = offer.Capacity
		self.Room = offer.Room
		self.Draining = offer.Draining
		self.Durable = offer.Durable
	})
}

// Introduced is closed once this peer has joined another, or has finished its first round of attempts.
func (m *Mesh) Introduced() <-chan struct{} { return m.gossip.Introduced() }

// Trouble returns a recent reason why this peer and another refused each other: different secrets or clusters, or the same name.
func (m *Mesh) Trouble() error { return m.gossip.Conflict() }

// Suspect records that a peer did not respond. It is not Responsive until it responds to a call again.
func (m *Mesh) Suspect(name string) { m.members.SetSuspect(name, true) }

// KnownAddresses returns where to look for the mesh after a restart.
func (m *Mesh) KnownAddresses() []string { return m.members.KnownAddresses() }

// Ring returns the current secret.
func (m *Mesh) Ring() secret.Ring { return m.identity.Ring() }

// SetRing changes the secret, and disconnects the peers that were verified with one that is now retired.
func (m *Mesh) SetRing(ring secret.Ring) error {
	if err := m.identity.SetRing(ring); err != nil {
		return err
	}
	m.calls.CloseUnverified()
	return m.gossip.SetRing(ring)
}

// BlobListener is the port for blob transfers. Serve it with TLS(nil).
func (m *Mesh) BlobListener() net.Listener { return m.blobs }

// DialBlobs connects to a member's port for blob transfers. Secure the connection with TLS(&to).
func (m *Mesh) DialBlobs(ctx context.Context, to Member) (net.Conn, error) {
	return m.cfg.Network.Dial(ctx, to.BlobAddress.String(), nil)
}

// TLS configures either end of a blob connection. The client passes the member that it expects, and the server nil.
func (m *Mesh) TLS(expect *Member) *tls.Config {
	return m.identity.TLS(func(key ed25519.PublicKey) bool { return expect == nil || key.Equal(expect.Key) })
}

// Admit checks that the other end of a blob connection has a current secret, and returns its key.
func (m *Mesh) Admit(state tls.ConnectionState) (ed25519.PublicKey, error) {
	return m.identity.Verify(state)
}
