package gossip

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/hashicorp/memberlist"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/datagram"
)

const (
	maxPacketSize = 64 << 10
	freePortTries = 10
)

// transport is a memberlist.Transport over a network.Network: TCP and UDP on one port.
type transport struct {
	// ctx interrupts exchanges with peers that hang, which would otherwise delay a shutdown.
	ctx        context.Context
	network    network.Network
	advertised netip.AddrPort
	tcp        net.Listener
	udp        net.PacketConn
	stalls     stalls
	// onDatagram is nil until Node.HandleDatagrams is called.
	onDatagram atomic.Pointer[datagramHandler]

	streams chan net.Conn
	packets chan *memberlist.Packet
	stop    context.CancelFunc
	readers sync.WaitGroup
}

func listen(ctx context.Context, cfg Config) (*transport, error) {
	t := &transport{ctx: ctx, network: cfg.Network, streams: make(chan net.Conn), packets: make(chan *memberlist.Packet)}
	err := t.bind(cfg.Bind, cfg.Advertise)
	// The free port that the system chose for TCP may be in use for UDP.
	for try := 1; err != nil && cfg.Bind.Port() == 0 && try < freePortTries; try++ {
		err = t.bind(cfg.Bind, cfg.Advertise)
	}
	if err != nil {
		return nil, err
	}
	open, stop := context.WithCancel(context.Background())
	t.stop = stop
	admission := newAdmission(cfg.Name)
	accept := func() (net.Conn, error) {
		conn, err := t.tcp.Accept()
		if err != nil {
			return nil, err
		}
		return admission.wrap(open, &stream{Conn: conn, extra: t.extraTime()}), nil
	}
	t.readers.Go(func() { forward(open, cfg.Log, accept, t.streams, func(conn net.Conn) { _ = conn.Close() }) })
	t.readers.Go(func() { forward(open, cfg.Log, t.packetReader(), t.packets, func(*memberlist.Packet) {}) })
	return t, nil
}

func (t *transport) bind(address netip.AddrPort, advertise netip.Addr) (err error) {
	t.tcp, err = t.network.Listen(t.ctx, "tcp", address.String())
	if err != nil {
		return err
	}
	port := network.PortOf(t.tcp)
	t.advertised = netip.AddrPortFrom(advertise, port)
	t.udp, err = t.network.ListenPacket(t.ctx, "udp", netip.AddrPortFrom(address.Addr(), port).String())
	if err != nil {
		_ = t.tcp.Close()
	}
	return err
}

// packetReader returns a function that reads the next packet of gossip. It skips empty ones, on which memberlist would panic.
func (t *transport) packetReader() func() (*memberlist.Packet, error) {
	buffer := make([]byte, maxPacketSize)
	return func() (*memberlist.Packet, error) {
		for {
			n, from, err := t.udp.ReadFrom(buffer)
			if err != nil {
				return nil, err
			}
			if datagram.IsPacket(buffer[:n]) {
				t.passOnDatagram(buffer[:n], from)
			} else if n > 0 {
				return &memberlist.Packet{Buf: bytes.Clone(buffer[:n]), From: from, Timestamp: time.Now()}, nil
			}
		}
	}
}

type datagramHandler = func(packet []byte, source netip.AddrPort)

func (t *transport) passOnDatagram(packet []byte, from net.Addr) {
	handle := t.onDatagram.Load()
	if source, isUDP := from.(*net.UDPAddr); isUDP && handle != nil {
		(*handle)(packet, source.AddrPort())
	}
}

// forward passes what it receives to memberlist until ctx ends. It outlasts errors such as a lack of file descriptors.
func forward[T any](ctx context.Context, log *slog.Logger, receive func() (T, error), to chan<- T, discard func(T)) {
	options := []backoff.RetryOption{
		backoff.WithBackOff(&backoff.ExponentialBackOff{InitialInterval: 5 * time.Millisecond, Multiplier: 2, MaxInterval: time.Second}),
		backoff.WithMaxElapsedTime(0),
		backoff.WithNotify(func(err error, _ time.Duration) { log.Debug("cannot receive gossip", "error", err) }),
	}
	for {
		received, err := backoff.Retry(ctx, receive, options...)
		if err != nil {
			return
		}
		select {
		case to <- received:
		case <-ctx.Done():
			discard(received)
		}
	}
}

func (t *transport) PacketCh() <-chan *memberlist.Packet { return t.packets }
func (t *transport) StreamCh() <-chan net.Conn           { return t.streams }

func (t *transport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return t.advertised.Addr().AsSlice(), int(t.advertised.Port()), nil
}

func (t *transport) WriteTo(packet []byte, address string) (time.Time, error) {
	to, err := netip.ParseAddrPort(address)
	if err == nil {
		_, err = t.udp.WriteTo(packet, net.UDPAddrFromAddrPort(to))
	}
	return time.Now(), err
}

// extraTime is added to the timeouts of streams. A probe that gets no ack in time falls back on a stream,
// so a peer that is short of CPU waits longer before it suspects another.
func (t *transport) extraTime() time.Duration { return min(maxExtraTime, t.stalls.recent(time.Now())) }

func (t *transport) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(t.ctx, timeout+t.extraTime())
	defer cancel()
	conn, err := t.network.Dial(ctx, address, nil)
	if err != nil {
		return nil, err
	}
	return interruptibleConn{&stream{Conn: conn, extra: t.extraTime()}, context.AfterFunc(t.ctx, func() { _ = conn.Close() })}, nil
}

func (t *transport) Shutdown() error {
	t.stop()
	defer t.readers.Wait()
	return errors.Join(t.tcp.Close(), t.udp.Close())
}

// interruptibleConn is closed when a context ends, unless it has been closed before.
type interruptibleConn struct {
	net.Conn
	release func() bool
}

func (c interruptibleConn) Close() error {
	c.release()
	return c.Conn.Close()
}
