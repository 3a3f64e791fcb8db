package rpc

import (
	"context"
	"net"
	"time"

	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/transport"
	"github.com/multiformats/go-multiaddr"
	mafmt "github.com/multiformats/go-multiaddr-fmt"
	manet "github.com/multiformats/go-multiaddr/net"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
)

const keepAlivePeriod = 30 * time.Second

// tcpTransport is libp2p's TCP transport over a network.Network. The library's own can listen only on real sockets.
// It does not set SO_REUSEPORT, with which a second peer on this node would share the port instead of failing.
type tcpTransport struct {
	network  network.Network
	upgrader transport.Upgrader
	port     uint16 // set by Listen
}

func (*tcpTransport) Protocols() []int { return []int{multiaddr.P_TCP} }
func (*tcpTransport) Proxy() bool      { return false }

func (*tcpTransport) CanDial(address multiaddr.Multiaddr) bool {
	return mafmt.And(mafmt.IP, mafmt.Base(multiaddr.P_TCP)).Matches(address)
}

func (t *tcpTransport) Dial(ctx context.Context, remote multiaddr.Multiaddr, id peer.ID) (transport.CapableConn, error) {
	_, address, err := manet.DialArgs(remote)
	if err != nil {
		return nil, err
	}
	conn, err := t.network.Dial(ctx, address, nil)
	if err != nil {
		return nil, err
	}
	setSocketOptions(conn)
	wrapped, err := manet.WrapNetConn(conn)
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return t.upgrader.Upgrade(ctx, t, wrapped, p2pnet.DirOutbound, id, &p2pnet.NullScope{})
}

func (t *tcpTransport) Listen(local multiaddr.Multiaddr) (transport.Listener, error) {
	protocol, address, err := manet.DialArgs(local)
	if err != nil {
		return nil, err
	}
	listener, err := t.network.Listen(context.Background(), protocol, address)
	if err != nil {
		return nil, err
	}
	t.port = network.PortOf(listener)
	wrapped, err := manet.WrapNetListener(optionsListener{listener})
	if err != nil {
		_ = listener.Close()
		return nil, err
	}
	return t.upgrader.UpgradeGatedMaListener(t, t.upgrader.GateMaListener(wrapped)), nil
}

// optionsListener sets the socket options of the connections that it accepts.
type optionsListener struct{ net.Listener }

func (l optionsListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	setSocketOptions(conn)
	return conn, err
}

// setSocketOptions sets the same options as libp2p's own transport. The connection works without them, so errors are ignored.
func setSocketOptions(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // a closed connection is reset, and does not stay in TIME_WAIT
		_ = tcp.SetKeepAlivePeriod(keepAlivePeriod)
	}
}
