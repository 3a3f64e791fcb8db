package memnet

import (
	"context"
	"net"
	"syscall"
)

// maxBacklog is how many connections may wait for Accept. Further dials get no response.
const maxBacklog = 4096

type listener struct {
	local endpoint

	mu      monitor
	backlog []*conn
	closed  bool
}

// Listen implements network.Network, for TCP.
func (h *Host) Listen(ctx context.Context, protocol, address string) (net.Listener, error) {
	l, err := bind(ctx, h, h.listeners, address, func(local endpoint) *listener { return &listener{local: local} })
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: protocol, Err: err}
	}
	return l, nil
}

// connect queues the server's end of a new connection, and returns the client's. It returns nil if the backlog is full.
func (l *listener) connect(r route) (*conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil, syscall.ECONNREFUSED
	}
	if len(l.backlog) >= maxBacklog {
		return nil, nil
	}
	client, server := newConnection(r)
	l.backlog = append(l.backlog, server)
	l.mu.broadcast()
	return client, nil
}

func (l *listener) Accept() (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.backlog) == 0 {
		if l.closed {
			return nil, &net.OpError{Op: "accept", Net: "tcp", Addr: l.Addr(), Err: net.ErrClosed}
		}
		l.mu.wait(nil)
	}
	accepted := l.backlog[0]
	l.backlog[0] = nil
	l.backlog = l.backlog[1:]
	return accepted, nil
}

func (l *listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return net.ErrClosed
	}
	l.closed = true
	for _, waiting := range l.backlog {
		_ = waiting.Close() // nobody else has it, so it is open
	}
	l.backlog = nil
	l.mu.broadcast()

	host := l.local.host
	host.mu.Lock()
	defer host.mu.Unlock()
	delete(host.listeners, l.local.address.Port())
	return nil
}

func (l *listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.local.address) }
