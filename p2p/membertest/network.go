//go:build e2e

package membertest

import (
	"context"
	"net"
	"net/netip"
	"sync"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
)

// namespace is the network of the played members.
type namespace struct {
	network.System
	enter func(work func() error) error
}

func (n namespace) Listen(ctx context.Context, protocol, address string) (listener net.Listener, err error) {
	err = n.enter(func() error {
		listener, err = n.System.Listen(ctx, protocol, address)
		return err
	})
	return listener, err
}

func (n namespace) ListenPacket(ctx context.Context, protocol, address string) (conn net.PacketConn, err error) {
	err = n.enter(func() error {
		conn, err = n.System.ListenPacket(ctx, protocol, address)
		return err
	})
	return conn, err
}

func (n namespace) Dial(ctx context.Context, address string, permit func(netip.AddrPort) error) (conn net.Conn, err error) {
	err = n.enter(func() error {
		conn, err = n.System.Dial(ctx, address, permit)
		return err
	})
	return conn, err
}

func localAddress(conn net.Conn) netip.Addr {
	return netip.MustParseAddrPort(conn.LocalAddr().String()).Addr()
}

// hostNetwork is one member's network. It has no listening socket of its own, which would take a file for each member.
type hostNetwork struct {
	namespace
	listener *sharedListener
}

func (n hostNetwork) Listen(context.Context, string, string) (net.Listener, error) {
	return n.listener, nil
}

// sharedListener yields the connections that a listener for all addresses has accepted for one of them.
type sharedListener struct {
	address  netip.AddrPort
	accepted chan net.Conn
	closed   chan struct{}
	closing  sync.Once
}

func newSharedListener(address netip.AddrPort) *sharedListener {
	return &sharedListener{address: address, accepted: make(chan net.Conn), closed: make(chan struct{})}
}

func (l *sharedListener) deliver(conn net.Conn) {
	select {
	case l.accepted <- conn:
	case <-l.closed:
		_ = conn.Close()
	}
}

func (l *sharedListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.accepted:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *sharedListener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.address) }

func (l *sharedListener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return nil
}
