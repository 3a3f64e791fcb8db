package memnet

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// conn is one end of a TCP connection.
type conn struct {
	in, out *pipe
	closed  atomic.Bool
}

func newConnection(r route) (client, server *conn) {
	forth := &pipe{route: r}
	back := &pipe{route: r.reversed()}
	client = &conn{in: back, out: forth}
	server = &conn{in: forth, out: back}
	client.count(func(stats *Stats) {
		stats.Dialed++
		stats.Open++
	})
	server.count(func(stats *Stats) {
		stats.Accepted++
		stats.Open++
	})
	return client, server
}

func (c *conn) count(change func(*Stats)) {
	if r := c.out.route; !r.local() {
		r.from.host.count(r.port, change)
	}
}

func (c *conn) Read(buffer []byte) (int, error) {
	n, err := c.in.read(buffer)
	return n, c.describe("read", err)
}

func (c *conn) Write(data []byte) (int, error) {
	n, err := c.out.write(data)
	if err != nil && c.closed.Load() {
		err = net.ErrClosed
	}
	return n, c.describe("write", err)
}

func (c *conn) describe(operation string, err error) error {
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return &net.OpError{Op: operation, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// CloseWrite makes the other end read io.EOF after what has been written. This end can still read.
func (c *conn) CloseWrite() error {
	c.out.closeWrite()
	return nil
}

func (c *conn) Close() error {
	if c.closed.Swap(true) {
		return c.describe("close", net.ErrClosed)
	}
	c.in.closeRead()
	c.out.closeWrite()
	c.count(func(stats *Stats) { stats.Open-- })
	return nil
}

func (c *conn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.out.route.from.address) }
func (c *conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.out.route.to.address) }

func (c *conn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.in.mu.update(func() { c.in.readDeadline = t })
	return nil
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	c.out.mu.update(func() { c.out.writeDeadline = t })
	return nil
}
