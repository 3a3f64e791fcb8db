// Package network is how a peer listens, dials and resolves names. Programs use System. Tests may
// use a host of package memnet instead, which lets whole peers run under testing/synctest.
package network

import (
	"context"
	"net"
	"net/netip"
	"syscall"
)

// receiveBufferSize lets a UDP socket absorb a burst of gossip.
const receiveBufferSize = 2 << 20

// Network is one machine's access to the network. Methods that package net also has behave as they do there.
type Network interface {
	Listen(ctx context.Context, protocol, address string) (net.Listener, error)
	ListenPacket(ctx context.Context, protocol, address string) (net.PacketConn, error)
	// Dial opens a TCP connection to HOST:PORT. Unless permit is nil, Dial calls it with each resolved
	// address just before it connects there, and sends nothing to an address for which it fails.
	Dial(ctx context.Context, address string, permit func(netip.AddrPort) error) (net.Conn, error)
	LookupNetIP(ctx context.Context, protocol, host string) ([]netip.Addr, error)
	InterfaceAddrs() ([]net.Addr, error)
}

// System is the operating system's network.
type System struct{}

// Listen implements Network.
func (System) Listen(ctx context.Context, protocol, address string) (net.Listener, error) {
	return (&net.ListenConfig{}).Listen(ctx, protocol, address)
}

// ListenPacket implements Network, for UDP.
func (System) ListenPacket(ctx context.Context, protocol, address string) (net.PacketConn, error) {
	conn, err := (&net.ListenConfig{}).ListenPacket(ctx, protocol, address)
	if udp, ok := conn.(*net.UDPConn); ok {
		// Linux reduces the size to its limit, but other systems refuse a size that is past theirs.
		for size := receiveBufferSize; size > 0 && udp.SetReadBuffer(size) != nil; {
			size /= 2
		}
	}
	return conn, err
}

// Dial implements Network.
func (System) Dial(ctx context.Context, address string, permit func(netip.AddrPort) error) (net.Conn, error) {
	var dialer net.Dialer
	if permit != nil {
		dialer.Control = func(_, resolved string, _ syscall.RawConn) error {
			target, err := netip.ParseAddrPort(resolved)
			if err != nil {
				return err
			}
			return permit(target)
		}
	}
	return dialer.DialContext(ctx, "tcp", address)
}

// LookupNetIP implements Network.
func (System) LookupNetIP(ctx context.Context, protocol, host string) ([]netip.Addr, error) {
	return net.DefaultResolver.LookupNetIP(ctx, protocol, host)
}

// InterfaceAddrs implements Network.
func (System) InterfaceAddrs() ([]net.Addr, error) { return net.InterfaceAddrs() }

// PortOf returns the port that a TCP listener has been given.
func PortOf(listener net.Listener) uint16 {
	return netip.MustParseAddrPort(listener.Addr().String()).Port()
}
