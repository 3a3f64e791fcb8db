package memnet

import (
	"bytes"
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"
)

// maxQueuedPackets is how many packets may be in flight to a socket or unread. Further ones are dropped.
const maxQueuedPackets = 1024

type packet struct {
	data    []byte
	from    netip.AddrPort
	arrival time.Time
}

// packetConn is a UDP socket.
type packetConn struct {
	local endpoint

	mu           monitor
	queue        []packet // in order of arrival
	readDeadline time.Time
	closed       bool
}

// ListenPacket implements network.Network, for UDP.
func (h *Host) ListenPacket(ctx context.Context, protocol, address string) (net.PacketConn, error) {
	c, err := bind(ctx, h, h.sockets, address, func(local endpoint) *packetConn { return &packetConn{local: local} })
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: protocol, Err: err}
	}
	return c, nil
}

func (c *packetConn) describe(operation string, err error) error {
	return &net.OpError{Op: operation, Net: "udp", Source: c.LocalAddr(), Err: err}
}

// WriteTo never waits, and does not report a packet that is lost.
func (c *packetConn) WriteTo(data []byte, to net.Addr) (int, error) {
	target, err := netip.ParseAddrPort(to.String())
	if err != nil {
		return 0, c.describe("write", err)
	}
	c.mu.Lock()
	closed := c.closed
	c.mu.Unlock()
	if closed {
		return 0, c.describe("write", net.ErrClosed)
	}
	host := c.local.host
	r := host.routeTo(c.local.address.Port(), target)
	if r.to.host == nil || host.network.firewall.Load().blocking("udp", r) != nil {
		return len(data), nil
	}
	arrival := r.carry(len(data), len(data) <= smallMessage)
	r.to.host.mu.Lock()
	receiver := r.to.host.sockets[target.Port()]
	r.to.host.mu.Unlock()
	if receiver != nil && receiver.local.receives(target) {
		receiver.enqueue(packet{data: bytes.Clone(data), from: r.from.address, arrival: arrival})
	}
	return len(data), nil
}

func (c *packetConn) enqueue(p packet) {
	c.mu.update(func() {
		at := len(c.queue)
		if at >= maxQueuedPackets {
			return
		}
		for at > 0 && c.queue[at-1].arrival.After(p.arrival) {
			at--
		}
		c.queue = slices.Insert(c.queue, at, p)
	})
}

func (c *packetConn) ReadFrom(buffer []byte) (int, net.Addr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		switch {
		case c.closed:
			return 0, nil, c.describe("read", net.ErrClosed)
		case reached(c.readDeadline):
			return 0, nil, c.describe("read", os.ErrDeadlineExceeded)
		case len(c.queue) == 0:
			c.mu.wait(nil, c.readDeadline)
		case !reached(c.queue[0].arrival):
			c.mu.wait(nil, c.readDeadline, c.queue[0].arrival)
		default:
			head := c.queue[0]
			c.queue = slices.Delete(c.queue, 0, 1)
			return copy(buffer, head.data), net.UDPAddrFromAddrPort(head.from), nil
		}
	}
}

func (c *packetConn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.describe("close", net.ErrClosed)
	}
	c.closed = true
	c.mu.broadcast()

	host := c.local.host
	host.mu.Lock()
	defer host.mu.Unlock()
	delete(host.sockets, c.local.address.Port())
	return nil
}

func (c *packetConn) LocalAddr() net.Addr { return net.UDPAddrFromAddrPort(c.local.address) }

func (c *packetConn) SetDeadline(t time.Time) error { return c.SetReadDeadline(t) }

func (c *packetConn) SetReadDeadline(t time.Time) error {
	c.mu.update(func() { c.readDeadline = t })
	return nil
}

// SetWriteDeadline has no effect, because WriteTo never waits.
func (c *packetConn) SetWriteDeadline(time.Time) error { return nil }
