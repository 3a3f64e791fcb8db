package rpc

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/libp2p/go-libp2p/core/crypto"
	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/sec"
	basichost "github.com/libp2p/go-libp2p/p2p/host/basic"
	"github.com/libp2p/go-libp2p/p2p/host/eventbus"
	"github.com/libp2p/go-libp2p/p2p/host/peerstore/pstoremem"
	"github.com/libp2p/go-libp2p/p2p/muxer/yamux"
	"github.com/libp2p/go-libp2p/p2p/net/connmgr"
	"github.com/libp2p/go-libp2p/p2p/net/swarm"
	"github.com/libp2p/go-libp2p/p2p/net/upgrader"
	libp2ptls "github.com/libp2p/go-libp2p/p2p/security/tls"
	"github.com/multiformats/go-multiaddr"
	manet "github.com/multiformats/go-multiaddr/net"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

const (
	handshakeTimeout = 5 * time.Second
	// With more than highWater connections, the connection manager closes some, down to lowWater.
	lowWater  = 64
	highWater = 128
)

// startHost assembles a libp2p host from only the parts that we use, which keeps QUIC, WebRTC and their memory out of the program.
func (e *Endpoint) startHost(cfg Config) (err error) {
	key, err := crypto.UnmarshalEd25519PrivateKey(cfg.Identity.Private)
	if err != nil {
		return err
	}
	id := identity.PeerID(cfg.Identity.Public)
	muxers := []upgrader.StreamMuxer{{ID: yamux.ID, Muxer: yamux.DefaultTransport}}
	encryption, err := libp2ptls.New(SecurityProtocol, key, muxers)
	if err != nil {
		return err
	}
	e.security = &security{tls: encryption, identity: cfg.Identity, onOtherSecret: cfg.OnOtherSecret, open: map[*verifiedConn]bool{}}
	unlimited := &p2pnet.NullResourceManager{} // calls and connections have bounds of their own
	upgrade, err := upgrader.New([]sec.SecureTransport{e.security}, muxers, nil, unlimited, nil)
	if err != nil {
		return err
	}
	peers, err := pstoremem.NewPeerstore()
	if err != nil {
		return err
	}
	owned := []io.Closer{peers}
	defer func() {
		if err != nil {
			for _, part := range slices.Backward(owned) {
				_ = part.Close()
			}
		}
	}()
	bus := eventbus.NewBus()
	e.swarm, err = swarm.NewSwarm(id, peers, bus, swarm.WithDialTimeout(handshakeTimeout), swarm.WithDialRanker(swarm.NoDelayDialRanker),
		swarm.WithIPv6BlackHoleSuccessCounter(nil), swarm.WithUDPBlackHoleSuccessCounter(nil))
	if err != nil {
		return err
	}
	owned = append(owned, e.swarm)
	tcp := &tcpTransport{network: cfg.Network, upgrader: upgrade}
	if err := errors.Join(peers.AddPrivKey(id, key), peers.AddPubKey(id, key.GetPublic()), e.swarm.AddTransport(tcp)); err != nil {
		return err
	}
	if err := e.swarm.AddListenAddr(multiaddrOf(cfg.Bind)); err != nil {
		return err
	}
	e.port = tcp.port
	manager, err := connmgr.NewConnManager(lowWater, highWater)
	if err != nil {
		return err
	}
	owned = append(owned, manager)
	advertised := multiaddrOf(netip.AddrPortFrom(cfg.Advertise, e.port))
	host, err := basichost.NewHost(e.swarm, &basichost.HostOpts{
		EventBus: bus, ConnManager: manager, UserAgent: "kuik-mesh", DisableSignedPeerRecord: true,
		AddrsFactory: func([]multiaddr.Multiaddr) []multiaddr.Multiaddr { return []multiaddr.Multiaddr{advertised} },
	})
	if err != nil {
		return err
	}
	host.Start()
	e.host = host
	return nil
}

func multiaddrOf(address netip.AddrPort) multiaddr.Multiaddr {
	converted, _ := manet.FromNetAddr(net.TCPAddrFromAddrPort(address)) // every TCP address converts
	return converted
}
