// Package gossip keeps a membership.List up to date. It runs memberlist, which spreads each
// peer's Meta and detects failures, and keeps joining the peers that should be there and are not.
//
// All of its traffic is encrypted with keys that are derived from the mesh secret.
package gossip

import (
	"context"
	"log"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"
	"golang.org/x/time/rate"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	keyUse           = "gossip v1"
	broadcastTimeout = 700 * time.Millisecond
	// pingTries allows for a datagram being lost on a link that works.
	pingTries = 3
	// smallMesh is the most members with which an exchange of member lists costs next to nothing. It is memberlist's threshold too.
	smallMesh = 32
	// gossipNodes is how many packets a peer may send in each of memberlist's rounds. A message is sent a fixed number of
	// times, which grows with the logarithm of the mesh, so a higher limit costs nothing until there is a backlog.
	gossipNodes = 10
	// After a burst of changeLineBurst, one line a second says who has come or gone.
	changeLineBurst = 200
)

// Config describes one peer's gossip.
type Config struct {
	Name      string
	Network   network.Network
	Bind      netip.AddrPort
	Advertise netip.Addr
	Ring      secret.Ring
	Members   *membership.List
	// Seeds, which may be nil, returns addresses to join, as HOST or HOST:PORT.
	Seeds func(context.Context) []string
	Log   *slog.Logger
}

// Node is one peer's gossip. Describe the peer with Update, then call Start.
type Node struct {
	cfg        Config
	keyring    *memberlist.Keyring
	transport  *transport
	memberlist *memberlist.Memberlist // nil until Start

	// backlog is nil until Start has created memberlist, which may call the delegate before that.
	backlog      atomic.Pointer[memberlist.TransmitLimitedQueue]
	learningMesh atomic.Bool // most of a list that is being merged is new to this peer
	messages     *memberlist.TransmitLimitedQueue
	deaths       *deaths
	agreement    agreement
	exchanges    *rate.Limiter // of member lists, started by this peer
	changeLines  *rate.Limiter

	lastConflict atomic.Pointer[conflict]
	warnings     *rate.Limiter // of a different secret or cluster

	introduced      <-chan struct{}
	closeIntroduced context.CancelFunc

	// broadcasting is a lock that keeps one broadcast about this peer from cancelling another before it is sent.
	// It is a channel because it is held during a wait, and waiting for a mutex stops the clock of testing/synctest.
	broadcasting chan struct{}

	selfMu      sync.Mutex
	self        membership.Meta
	selfChanged loop.Signal

	workers sync.WaitGroup
}

// Listen binds the gossip port. When ctx ends, exchanges with other peers are interrupted.
func Listen(ctx context.Context, cfg Config) (*Node, error) {
	keys := cfg.Ring.Keys(keyUse)
	keyring, err := memberlist.NewKeyring(keys, keys[0])
	if err != nil {
		return nil, err
	}
	transport, err := listen(ctx, cfg)
	if err != nil {
		return nil, err
	}
	introduced, closeIntroduced := context.WithCancel(ctx)
	return &Node{
		cfg: cfg, keyring: keyring, transport: transport, introduced: introduced.Done(), closeIntroduced: closeIntroduced,
		broadcasting: make(chan struct{}, 1), selfChanged: loop.NewSignal(), warnings: rate.NewLimiter(rate.Every(warnInterval), 1),
		messages: &memberlist.TransmitLimitedQueue{NumNodes: cfg.Members.Size, RetransmitMult: messageRetransmitMult},
		deaths:   newDeaths(cfg.Members, &transport.stalls), exchanges: rate.NewLimiter(rate.Every(minExchangeInterval), exchangeBurst),
		changeLines: rate.NewLimiter(1, changeLineBurst),
	}, nil
}

// Start gossips and looks for other peers in the background, until ctx ends.
func (n *Node) Start(ctx context.Context) (err error) {
	cfg := memberlist.DefaultLANConfig()
	cfg.Name = n.cfg.Name
	cfg.Transport = n.transport
	cfg.Keyring = n.keyring
	cfg.Logger = log.New(logWriter{n}, "", 0)
	cfg.Delegate = delegate{n}
	cfg.Events = delegate{n}
	cfg.Conflict = delegate{n}
	cfg.Merge = delegate{n}
	cfg.Alive = delegate{n}
	cfg.Ping = delegate{n}
	cfg.TCPTimeout = streamTimeout
	cfg.PushPullInterval = basePushPullInterval
	cfg.GossipNodes = gossipNodes
	cfg.SuspicionMaxTimeoutMult = 3
	cfg.EnableCompression = false         // its buffers cost more than it saves on small packets
	cfg.DeadNodeReclaimTime = time.Second // a replaced node keeps its name at a new address
	n.memberlist, err = memberlist.Create(cfg)
	if err != nil {
		return err
	}
	backlog, err := backlogOf(n.memberlist)
	if err != nil {
		return err
	}
	n.backlog.Store(backlog)
	n.dropJoinBacklog()
	n.workers.Go(func() { n.tickLoop(ctx) })
	n.workers.Go(func() { n.joinLoop(ctx) })
	n.workers.Go(func() { n.broadcastLoop(ctx) })
	return nil
}

// Close frees the port. The contexts of Listen and Start must have ended.
func (n *Node) Close() {
	n.workers.Wait()
	// Nothing can be done about an error at this point.
	if n.memberlist != nil {
		_ = n.memberlist.Shutdown()
	} else {
		_ = n.transport.Shutdown()
	}
}

// Address is where others can join this peer.
func (n *Node) Address() netip.AddrPort { return n.transport.advertised }

// HandleDatagrams sets what receives the packets of package datagram. They share the gossip
// port, which firewalls allow already. handle must neither wait nor keep the packet.
func (n *Node) HandleDatagrams(handle datagramHandler) { n.transport.onDatagram.Store(&handle) }

// SendDatagram sends a packet from the gossip port.
func (n *Node) SendDatagram(packet []byte, to netip.AddrPort) {
	_, _ = n.transport.udp.WriteTo(packet, net.UDPAddrFromAddrPort(to)) // the caller allows for lost packets
}

// SetRing changes the keys with which gossip is encrypted and decrypted.
func (n *Node) SetRing(ring secret.Ring) error {
	defer n.cfg.Members.ClearRefusals() // they may have been for the old secret
	keys := ring.Keys(keyUse)
	for _, key := range keys {
		if err := n.keyring.AddKey(key); err != nil {
			return err
		}
	}
	// RemoveKey shifts the list while others read it, unless the key is the last. So the current keys first move to the front.
	order := keys[:1]
	if len(n.keyring.GetKeys()) > len(keys) {
		order = keys
	}
	for _, key := range slices.Backward(order) {
		if err := n.keyring.UseKey(key); err != nil {
			return err
		}
	}
	for _, retired := range slices.Backward(n.keyring.GetKeys()[len(keys):]) {
		if err := n.keyring.RemoveKey(retired); err != nil {
			return err
		}
	}
	return nil
}

// Update changes what this peer gossips about itself. Its own member list changes at once.
func (n *Node) Update(change func(*membership.Meta)) {
	n.selfMu.Lock()
	defer n.selfMu.Unlock()
	change(&n.self)
	n.cfg.Members.SetAlive(n.cfg.Name, n.Address(), n.self)
	n.selfChanged.Notify()
}

func (n *Node) meta() membership.Meta {
	n.selfMu.Lock()
	defer n.selfMu.Unlock()
	return n.self
}

func (n *Node) broadcastLoop(ctx context.Context) {
	for {
		select {
		case <-n.selfChanged:
			n.broadcasting <- struct{}{}
			if !n.meta().Leaving {
				_ = n.memberlist.UpdateNode(broadcastTimeout) // the update goes on spreading after a timeout
			}
			<-n.broadcasting
		case <-ctx.Done():
			return
		}
	}
}

// Leave tells the others that this peer is about to stop. Before Start it does nothing.
func (n *Node) Leave() {
	if n.memberlist == nil {
		return
	}
	n.broadcasting <- struct{}{}
	defer func() { <-n.broadcasting }()
	n.Update(func(self *membership.Meta) { self.Leaving = true })
	// If either times out, the others find this peer dead, which is just as safe.
	began := time.Now()
	_ = n.memberlist.UpdateNode(broadcastTimeout)
	if n.cfg.Members.Size() > 2 {
		// The second message replaces the first wherever it catches up with it, so the first needs a lead.
		time.Sleep(broadcastTimeout - time.Since(began))
	}
	_ = n.memberlist.Leave(broadcastTimeout)
}

// Ping checks that a peer responds over UDP.
func (n *Node) Ping(name string, address netip.AddrPort) (err error) {
	for range pingTries {
		_, err = n.memberlist.Ping(name, net.UDPAddrFromAddrPort(address))
		if err == nil {
			break
		}
	}
	return err
}
