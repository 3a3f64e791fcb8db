//go:build e2e

package membertest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"
	"golang.org/x/net/ipv4"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/datagram"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/gossip"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// introducedAtOnce is well within memberlist's queue of incoming messages, past which it drops them.
	introducedAtOnce = 250
	exchangeTimeout  = 10 * time.Second
)

// gossiper gossips for all played members. The oldest of them runs a real gossip node, which takes part in every
// exchange of member lists, whatever address the real peer dials. The datagrams for the others are answered here.
//
// In a real mesh a peer is probed, and is asked for its list, as often as it does so itself.
// So whomever the node chooses to probe or to exchange lists with, the real peer gets that probe or exchange.
type gossiper struct {
	mesh    *Mesh
	self    *Member
	wire    wire
	node    *gossip.Node
	members *membership.List
	socket  net.PacketConn

	exchanges, suspicions atomic.Int64
	// peerIncarnation is that of the real peer's last death.
	peerIncarnation atomic.Uint32
}

func startGossiper(ctx context.Context, m *Mesh) (g *gossiper, err error) {
	played := m.Members()
	g = &gossiper{mesh: m, self: played[0]}
	g.wire, err = newWire(m.cfg.Ring)
	if err != nil {
		return nil, err
	}
	g.members = membership.New(membership.Config{Name: g.self.Name, Capabilities: m.cfg.Capabilities, RememberDead: time.Hour})
	context.AfterFunc(m.ctx, g.members.Close)
	g.node, err = gossip.Listen(m.ctx, gossip.Config{
		Name: g.self.Name, Network: gossipNetwork{m.network, g}, Ring: m.cfg.Ring, Members: g.members,
		Bind: netip.AddrPortFrom(netip.IPv4Unspecified(), gossipPort), Advertise: g.self.address, Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		return nil, err
	}
	g.node.Update(func(self *membership.Meta) { *self = g.self.meta() })
	if err := g.node.Start(m.ctx); err != nil {
		return g, err
	}
	for batch := range slices.Chunk(played[1:], introducedAtOnce) {
		if err := g.introduce(ctx, batch); err != nil {
			return g, err
		}
	}
	return g, nil
}

// introduce tells the node of members, until it lists them.
func (g *gossiper) introduce(ctx context.Context, members []*Member) error {
	for {
		members = slices.DeleteFunc(members, func(member *Member) bool { return g.members.Member(member.Name).State.Live() })
		if len(members) == 0 {
			return nil
		}
		for _, member := range members {
			g.send(g.node.Address(), aliveType, member.alive())
		}
		if !Pause(ctx, 50*time.Millisecond) {
			return fmt.Errorf("the played members' gossip node does not list %s: %w", members[0].Name, ctx.Err())
		}
	}
}

func (p *Member) alive() message {
	return message{
		Incarnation: p.incarnation.Load(), Node: p.Name, Addr: p.address.AsSlice(), Port: gossipPort, Meta: p.meta().Encode(),
		Vsn: []uint8{memberlist.ProtocolVersionMin, memberlist.ProtocolVersionMax, memberlist.ProtocolVersion2Compatible, 0, 0, 0},
	}
}

func (g *gossiper) send(to netip.AddrPort, kind messageType, m message) {
	g.sendEncoded(net.UDPAddrFromAddrPort(to), g.wire.encode(kind, m))
}

func (g *gossiper) sendEncoded(to net.Addr, encoded []byte) {
	_, _ = g.socket.WriteTo(g.wire.packet(encoded), to) // gossip allows for lost datagrams
}

// spread delivers news to the real peer as many times as each member sends it on, which is how often each receives it.
func (g *gossiper) spread(kind messageType, news message) {
	g.send(g.node.Address(), kind, news)
	copies := memberlist.DefaultLANConfig().RetransmitMult * int(math.Ceil(math.Log10(float64(g.mesh.cfg.Members+1))))
	for range copies {
		g.send(g.mesh.cfg.PeerAddress, kind, news)
	}
}

// answer replies to a message for another member than the node, and reports whether it was one.
func (g *gossiper) answer(encoded []byte, from net.Addr) bool {
	kind := messageType(encoded[0])
	if kind != pingType && kind != indirectPingType && kind != suspectType {
		return false
	}
	m, err := g.wire.decode(encoded)
	if err != nil || m.Node == g.self.Name || m.Node == g.mesh.cfg.PeerName {
		return false
	}
	member := g.mesh.named(m.Node)
	switch {
	case member == nil && kind == indirectPingType:
		g.sendEncoded(from, g.wire.encode(nackType, message{SeqNo: m.SeqNo}))
	case member == nil:
	case kind != suspectType:
		g.sendEncoded(from, g.wire.encode(ackType, message{SeqNo: m.SeqNo}))
	case member.incarnation.CompareAndSwap(m.Incarnation, m.Incarnation+1):
		g.suspicions.Add(1)
		g.spread(aliveType, member.alive())
	}
	return true
}

// gossipNetwork is the node's network.
type gossipNetwork struct {
	namespace
	gossiper *gossiper
}

func (n gossipNetwork) Listen(ctx context.Context, protocol, address string) (net.Listener, error) {
	listener, err := n.namespace.Listen(ctx, protocol, address)
	return gossipListener{listener, n.gossiper}, err
}

func (n gossipNetwork) ListenPacket(ctx context.Context, protocol, address string) (_ net.PacketConn, err error) {
	n.gossiper.socket, err = n.namespace.ListenPacket(ctx, protocol, address)
	if err != nil {
		return nil, err
	}
	addressed := ipv4.NewPacketConn(n.gossiper.socket)
	return &gossipSocket{PacketConn: n.gossiper.socket, addressed: addressed, gossiper: n.gossiper}, addressed.SetControlMessage(ipv4.FlagDst, true)
}

func (n gossipNetwork) Dial(ctx context.Context, address string, _ func(netip.AddrPort) error) (net.Conn, error) {
	m := n.gossiper.mesh
	to := netip.MustParseAddrPort(address)
	if to != m.cfg.PeerAddress && m.at(to.Addr()) == nil {
		return nil, errDead
	}
	n.gossiper.exchanges.Add(1)
	return n.namespace.Dial(ctx, m.cfg.PeerAddress.String(), nil)
}

var errDead = errors.New("the member has been killed")

// gossipListener closes the connections to dead members.
type gossipListener struct {
	net.Listener
	gossiper *gossiper
}

func (l gossipListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if l.gossiper.mesh.at(localAddress(conn)) != nil {
			l.gossiper.exchanges.Add(1)
			return conn, nil
		}
		_ = conn.Close()
	}
}

// gossipSocket is the node's view of the socket that all members share.
type gossipSocket struct {
	net.PacketConn
	// addressed is the same socket, and tells to which member's address a datagram was sent.
	addressed *ipv4.PacketConn
	gossiper  *gossiper
	// unread are the messages for the node that are left of the last datagram, which came from sender.
	unread [][]byte
	sender net.Addr
}

func (s *gossipSocket) ReadFrom(buffer []byte) (int, net.Addr, error) {
	g := s.gossiper
	for len(s.unread) == 0 {
		n, header, from, err := s.addressed.ReadFrom(buffer)
		if err != nil {
			return 0, nil, err
		}
		if datagram.IsPacket(buffer[:n]) {
			to, _ := netip.AddrFromSlice(header.Dst)
			g.mesh.at(to).receiveDatagram(buffer[:n])
			continue
		}
		s.sender = from
		s.unread = slices.DeleteFunc(g.wire.messagesIn(buffer[:n]), func(encoded []byte) bool { return g.answer(encoded, from) })
	}
	n := copy(buffer, g.wire.packet(s.unread[0]))
	s.unread = s.unread[1:]
	return n, s.sender, nil
}

// WriteTo drops the news that the node sends to played members. They know it, and spread has told the real peer.
func (s *gossipSocket) WriteTo(packet []byte, to net.Addr) (int, error) {
	g := s.gossiper
	peer := g.mesh.cfg.PeerAddress
	if to.String() == peer.String() {
		return s.PacketConn.WriteTo(packet, to)
	}
	for _, encoded := range g.wire.messagesIn(packet) {
		if messageType(encoded[0]) != pingType || !g.answer(encoded, net.UDPAddrFromAddrPort(g.node.Address())) {
			continue
		}
		probe, _ := g.wire.decode(encoded) // answer has read it
		probe.Node = g.mesh.cfg.PeerName
		g.send(peer, pingType, probe)
	}
	return len(packet), nil
}

// Exchanges counts the gossip connections between the real peer and the members, apart from those of Exchange.
func (m *Mesh) Exchanges() int { return int(m.gossip.exchanges.Load()) }

// ExchangeInterval is how often each peer starts a routine exchange of member lists.
func (m *Mesh) ExchangeInterval() time.Duration { return gossip.PushPullInterval(m.cfg.Members + 1) }

// Suspicions counts how often a live member has had to refute the real peer's suspicion.
func (m *Mesh) Suspicions() int { return int(m.gossip.suspicions.Load()) }

// PeerIsLive reports whether the members consider the real peer live.
func (m *Mesh) PeerIsLive() bool { return m.peer().State.Live() }

// PeerHas reports whether the real peer gossips a capability.
func (m *Mesh) PeerHas(capability mesh.Capabilities) bool {
	return m.peer().Meta.Capabilities.Has(capability)
}

// DeclarePeerDead makes the members consider the real peer dead, as they would some time after it has stopped.
func (m *Mesh) DeclarePeerDead() {
	// A death counts only if its incarnation is not older than the peer's, which the members' list does not show.
	const step = 1000
	later := m.gossip.peerIncarnation.Add(step)
	m.gossip.send(m.gossip.node.Address(), deadType, message{Incarnation: later, Node: m.cfg.PeerName, From: m.gossip.self.Name})
}

// Exchange returns a function that makes one full exchange of member lists with the real peer, as a member that joins it does.
// The function is cheap, and may run many times at once. It fails if the peer closes the connection without sending its list.
func (m *Mesh) Exchange() func(context.Context) error {
	members := m.Members()[1:] // only the node knows its own incarnation
	parts := []message{{Nodes: len(members), Join: true}}
	for _, member := range members {
		state := member.alive()
		state.Name = state.Node
		state.Node = ""
		parts = append(parts, state)
	}
	request := m.gossip.wire.stream(m.gossip.wire.encode(pushPullType, parts...))
	return func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, exchangeTimeout)
		defer cancel()
		conn, err := m.network.Dial(ctx, m.cfg.PeerAddress.String(), nil)
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		if _, err := conn.Write(request); err != nil {
			return err
		}
		reply, err := io.ReadAll(conn)
		if err == nil && !m.gossip.wire.isList(reply) {
			return errors.New("the peer has not sent its member list")
		}
		return err
	}
}
