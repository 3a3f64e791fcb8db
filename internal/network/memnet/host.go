package memnet

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"time"
)

const (
	firstEphemeralPort = 32768
	// A dial that gets no response is repeated as on Linux: after 1 s, 2 s, 4 s and so on, for 127 s in all.
	firstSYNTimeout = time.Second
	synAttempts     = 7
)

// Host is one machine, with one address and a loopback interface of its own. It implements network.Network.
type Host struct {
	network *Network
	addr    netip.Addr

	mu        sync.Mutex
	link      Link
	up, down  queue
	listeners map[uint16]*listener
	sockets   map[uint16]*packetConn
	lastPort  uint16
	stats     map[uint16]*Stats
}

// Addr is the host's IP address.
func (h *Host) Addr() netip.Addr { return h.addr }

// InterfaceAddrs implements network.Network.
func (h *Host) InterfaceAddrs() ([]net.Addr, error) {
	return []net.Addr{&net.IPNet{IP: h.addr.AsSlice(), Mask: net.CIDRMask(8, 32)}}, nil
}

// LookupNetIP implements network.Network. It takes no time.
func (h *Host) LookupNetIP(_ context.Context, _, name string) ([]netip.Addr, error) {
	if literal, err := netip.ParseAddr(name); err == nil {
		return []netip.Addr{literal.Unmap()}, nil
	}
	found := h.network.resolve(name)
	if len(found) == 0 {
		return nil, &net.DNSError{Err: "no such host", Name: name, IsNotFound: true}
	}
	return found, nil
}

// resolve returns the first address for HOST:PORT.
func (h *Host) resolve(ctx context.Context, address string) (netip.AddrPort, error) {
	name, portText, err := net.SplitHostPort(address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return netip.AddrPort{}, err
	}
	found, err := h.LookupNetIP(ctx, "ip", cmp.Or(name, "0.0.0.0"))
	if err != nil {
		return netip.AddrPort{}, err
	}
	return netip.AddrPortFrom(found[0], uint16(port)), nil
}

// bind registers the socket that create returns in one of the host's tables of ports.
func bind[S any](ctx context.Context, h *Host, table map[uint16]*S, address string, create func(endpoint) *S) (*S, error) {
	local, err := h.resolve(ctx, address)
	if err != nil {
		return nil, err
	}
	ip := local.Addr()
	if !ip.IsUnspecified() && !ip.IsLoopback() && ip != h.addr {
		return nil, syscall.EADDRNOTAVAIL
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	port := local.Port()
	if port == 0 {
		port = h.freePort()
	}
	if table[port] != nil {
		return nil, syscall.EADDRINUSE
	}
	table[port] = create(endpoint{h, netip.AddrPortFrom(ip, port)})
	return table[port], nil
}

// freePort returns the next ephemeral port that nothing listens on. The caller holds mu.
func (h *Host) freePort() uint16 {
	for {
		h.lastPort = max(h.lastPort+1, firstEphemeralPort)
		if h.listeners[h.lastPort] == nil && h.sockets[h.lastPort] == nil {
			return h.lastPort
		}
	}
}

// routeTo returns the route from a port of this host. Its to.host is nil if no host has the target address.
func (h *Host) routeTo(fromPort uint16, target netip.AddrPort) route {
	r := route{
		from: endpoint{h, netip.AddrPortFrom(h.addr, fromPort)},
		to:   endpoint{h.network.host(target.Addr()), target},
		port: target.Port(),
	}
	if target.Addr().IsLoopback() {
		r.from.address = netip.AddrPortFrom(target.Addr(), fromPort)
		r.to.host = h
	}
	return r
}

// receives reports whether a socket that is bound to e gets what is sent to the same port at target.
func (e endpoint) receives(target netip.AddrPort) bool {
	return e.address.Addr().IsUnspecified() || e.address.Addr() == target.Addr()
}

// Dial implements network.Network. It takes one round trip, and tries only the first address of a name.
func (h *Host) Dial(ctx context.Context, address string, permit func(netip.AddrPort) error) (net.Conn, error) {
	target, err := h.resolve(ctx, address)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: err}
	}
	if permit != nil {
		err = permit(target)
	}
	var established *conn
	if err == nil {
		established, err = h.connect(ctx, target)
	}
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Addr: net.TCPAddrFromAddrPort(target), Err: err}
	}
	return established, nil
}

func (h *Host) connect(ctx context.Context, target netip.AddrPort) (*conn, error) {
	h.mu.Lock()
	port := h.freePort()
	h.mu.Unlock()
	for attempt := range synAttempts {
		established, err := h.handshake(ctx, h.routeTo(port, target))
		if established != nil || err != nil {
			return established, err
		}
		if err := sleep(ctx, firstSYNTimeout<<attempt); err != nil {
			return nil, err
		}
	}
	return nil, syscall.ETIMEDOUT
}

// handshake returns neither a connection nor an error if there is no response.
func (h *Host) handshake(ctx context.Context, r route) (*conn, error) {
	if r.to.host == nil {
		return nil, nil
	}
	firewall := h.network.firewall.Load()
	rule := firewall.blocking("tcp", r)
	refused := rule != nil && rule.Refuse
	if !refused && !firewall.allowsStream(r) {
		return nil, nil
	}
	if err := sleep(ctx, 2*r.latency()); err != nil {
		return nil, err
	}
	r.to.host.mu.Lock()
	listener := r.to.host.listeners[r.port]
	r.to.host.mu.Unlock()
	if refused || listener == nil || !listener.local.receives(r.to.address) {
		return nil, syscall.ECONNREFUSED
	}
	return listener.connect(r)
}
