// Package rpc makes and serves calls between peers, over libp2p's protocols.
//
// A call is one request and one response on a yamux stream. The connection beneath it is
// encrypted with TLS, and is used only after both sides have shown a proof of the mesh secret.
// A small call to a peer with no connection can go in datagrams instead.
//
// The package keeps its connections itself. libp2p's host neither bounds handshakes nor
// tells a slow peer from a dead one, and it abandons a dial together with the call that began it.
package rpc

import (
	"context"
	"net"
	"net/netip"
	"sync"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/multiformats/go-multistream"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/datagram"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

// The libp2p protocols of this package. Their names are part of the peer protocol.
const (
	SecurityProtocol = "/kuik-mesh/tls/1"
	CallProtocol     = "/kuik-mesh/call/1"
)

// limits bound what an Endpoint holds at a time. Beyond them, callers get ErrBusy.
type limits struct {
	connections int
	// handshakes bounds the inbound TLS handshakes that run. With more, calls would wait for the CPU behind them.
	handshakes int
	// accepted bounds the inbound connections that are in their handshake or wait for it.
	accepted int
	// sockets also counts those that are being refused. Further ones wait in the kernel's backlog.
	sockets int
	dials   int
	// streams bounds the inbound streams, and calls those of them whose handler is running.
	streams, calls int
}

func defaultLimits() limits {
	return limits{connections: 512, handshakes: 32, accepted: 512, sockets: 2048, dials: 512, streams: 4096, calls: 1024}
}

// Config describes one peer's Endpoint.
type Config struct {
	Network   network.Network
	Bind      netip.AddrPort
	Advertise netip.Addr
	Identity  *identity.Identity
	// Datagrams sends the packets that other peers pass to their ReceiveDatagram.
	Datagrams datagram.Link
	// OnOtherSecret is called with the address of a peer whose proof was refused.
	OnOtherSecret func(address string)
	// OnHandshakeFailed is called for a peer that began a handshake and did not finish it.
	// The calls that waited for it may have ended with ErrBusy by then.
	OnHandshakeFailed func(peer.ID)
}

// Endpoint is one peer's side of all calls. Register handlers, then call Start.
type Endpoint struct {
	cfg         Config
	id          peer.ID
	listener    net.Listener
	security    *security
	connections *connections
	datagrams   *datagram.Endpoint
	latency     latency

	handlersMu sync.RWMutex
	handlers   map[string]Handler

	streamHandlers map[string]StreamHandler
	protocols      *multistream.MultistreamMuxer[string]

	handshakes, accepted, sockets, streams, calls semaphore

	dialsMu  sync.Mutex
	dials    map[peer.ID]*dial
	maxDials int

	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	workers sync.WaitGroup
}

// Listen binds the port for calls.
func Listen(cfg Config) (*Endpoint, error) { return listen(cfg, defaultLimits()) }

func listen(cfg Config, limit limits) (*Endpoint, error) {
	security, err := newSecurity(cfg.Identity, cfg.OnOtherSecret)
	if err != nil {
		return nil, err
	}
	family := "tcp6"
	if cfg.Bind.Addr().Unmap().Is4() {
		family = "tcp4"
	}
	listener, err := cfg.Network.Listen(context.Background(), family, cfg.Bind.String())
	if err != nil {
		return nil, err
	}
	e := &Endpoint{
		cfg: cfg, id: identity.PeerID(cfg.Identity.Public), listener: listener, security: security,
		connections: newConnections(limit.connections), dials: map[peer.ID]*dial{}, maxDials: limit.dials,
		handlers: map[string]Handler{}, streamHandlers: map[string]StreamHandler{}, protocols: multistream.NewMultistreamMuxer[string](),
		handshakes: make(semaphore, limit.handshakes), accepted: make(semaphore, limit.accepted), sockets: make(semaphore, limit.sockets),
		streams: make(semaphore, limit.streams), calls: make(semaphore, limit.calls),
	}
	e.ctx, e.stop = context.WithCancel(context.Background())
	e.datagrams = datagram.New(datagram.Config{Identity: cfg.Identity, Link: cfg.Datagrams, Serve: e.serveDatagrams})
	e.protocols.AddHandler(CallProtocol, nil)
	e.HandleStream(identifyProtocol, e.identify)
	return e, nil
}

// Port is the port that Listen bound.
func (e *Endpoint) Port() uint16 { return network.PortOf(e.listener) }

// Self describes this peer to others.
func (e *Endpoint) Self() Target {
	return Target{ID: e.id, Address: netip.AddrPortFrom(e.cfg.Advertise, e.Port()), Self: true}
}

// Start begins to accept connections.
func (e *Endpoint) Start() { e.workers.Go(e.accept) }

// Close frees the port, closes all connections, ends the handlers' contexts and waits for the handlers.
func (e *Endpoint) Close() {
	e.dialsMu.Lock()
	e.stop() // under the lock, so that no dial starts during the wait below
	e.dialsMu.Unlock()
	_ = e.listener.Close() // nothing can be done about an error at this point
	e.datagrams.Close()
	e.workers.Wait()
}

// semaphore holds a token for each of a bounded number of things.
type semaphore chan struct{}

func (s semaphore) tryAcquire() bool {
	select {
	case s <- struct{}{}:
		return true
	default:
		return false
	}
}

// acquire waits for a token, and fails if ctx ends first.
func (s semaphore) acquire(ctx context.Context) bool {
	select {
	case s <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (s semaphore) release() { <-s }
