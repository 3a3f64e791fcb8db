// Package rpc makes and serves calls between peers, over libp2p.
//
// A call is one request and one response on a yamux stream. The connection beneath it is
// encrypted with TLS, and is used only after both sides have shown a proof of the mesh secret.
package rpc

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/libp2p/go-libp2p/core/host"
	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/p2p/net/swarm"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

// The libp2p protocols of this package. Their names are part of the peer protocol.
const (
	SecurityProtocol = "/kuik-mesh/tls/1"
	CallProtocol     = "/kuik-mesh/call/1"
)

const (
	maxConcurrentCalls = 1024
	serveTimeout       = 30 * time.Second
)

// Config describes one peer's Endpoint.
type Config struct {
	Network   network.Network
	Bind      netip.AddrPort
	Advertise netip.Addr
	Identity  *identity.Identity
	// OnOtherSecret is called with the address of a peer whose proof was refused.
	OnOtherSecret func(address string)
}

// Handler serves one method. The request and the response are CBOR.
type Handler func(ctx context.Context, from peer.ID, request []byte) ([]byte, error)

// Endpoint is one peer's side of all calls. Register handlers with Handle, then call Start.
type Endpoint struct {
	host     host.Host
	swarm    *swarm.Swarm
	port     uint16
	security *security
	handlers map[string]Handler
	serving  chan struct{} // holds a token for each call that is being served
	streams  streamPool
	latency  latency
}

// Listen binds the port for calls.
func Listen(cfg Config) (*Endpoint, error) {
	e := &Endpoint{
		handlers: map[string]Handler{},
		serving:  make(chan struct{}, maxConcurrentCalls),
		streams:  streamPool{idle: map[peer.ID][]idleStream{}},
	}
	if err := e.startHost(cfg); err != nil {
		return nil, err
	}
	return e, nil
}

// Port is the port that Listen bound.
func (e *Endpoint) Port() uint16 { return e.port }

// Host is the libp2p host, whose connections other protocols may share.
func (e *Endpoint) Host() host.Host { return e.host }

// Handle registers the handler of a method. Call it only before Start.
func (e *Endpoint) Handle(method string, handler Handler) { e.handlers[method] = handler }

// Start begins to serve calls. The handlers' contexts end with ctx.
func (e *Endpoint) Start(ctx context.Context) {
	e.host.SetStreamHandler(CallProtocol, func(stream p2pnet.Stream) { e.serveStream(ctx, stream) })
}

// Close frees the port, closes all connections and waits for the handlers. The context of Start must have ended.
func (e *Endpoint) Close() {
	_ = e.host.Close() // nothing can be done about an error at this point
	for range cap(e.serving) {
		e.serving <- struct{}{}
	}
}

// serveStream serves one call after another, until the stream fails or stays idle.
func (e *Endpoint) serveStream(ctx context.Context, stream p2pnet.Stream) {
	defer func() { _ = stream.Reset() }()
	for stream.SetDeadline(time.Now().Add(closeAfter)) == nil {
		request, err := readFrame(stream)
		if err != nil {
			return
		}
		frame := e.serve(ctx, stream.Conn().RemotePeer(), request)
		if frame == nil || stream.SetDeadline(time.Now().Add(serveTimeout)) != nil {
			return
		}
		if _, err := stream.Write(frame); err != nil {
			return
		}
	}
}

// serve returns the frame of the response, or nil if too many calls are being served.
func (e *Endpoint) serve(ctx context.Context, from peer.ID, request envelope) (frame []byte) {
	select {
	case e.serving <- struct{}{}:
		defer func() { <-e.serving }()
	default:
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, serveTimeout)
	defer cancel()
	body, err := e.dispatch(ctx, from, request)
	if err == nil {
		frame, err = encodeFrame(envelope{Body: body})
	}
	if err != nil {
		frame, _ = encodeFrame(envelope{Error: strings.ToValidUTF8(err.Error(), "?")})
	}
	return frame
}

func (e *Endpoint) dispatch(ctx context.Context, from peer.ID, request envelope) ([]byte, error) {
	handler, known := e.handlers[request.Method]
	if !known {
		return nil, unknownCall(request.Method)
	}
	return handler(ctx, from, request.Body)
}

func unknownCall(method string) error { return fmt.Errorf("%w %.64q", ErrUnknownCall, method) }
