package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/multiformats/go-multiaddr"
	manet "github.com/multiformats/go-multiaddr/net"
)

// callAttempts allows for a first attempt on a connection that has just died. Every method is safe to repeat.
const callAttempts = 2

var (
	// ErrNoResponse means that the peer could not be reached, or did not respond before the timeout.
	ErrNoResponse = errors.New("no response")
	// ErrBusy means that the peer is running, but that it or this one has no room or time for the call now.
	// Its text is part of the peer protocol.
	ErrBusy = errors.New("busy; try again shortly")
	// ErrUnknownCall means that the peer responded, but has no handler for the method.
	// Its text is part of the peer protocol, because the first release sends nothing else to recognise it by.
	ErrUnknownCall = errors.New("this release does not know the call")
)

// Target is the peer that a call goes to.
type Target struct {
	ID      peer.ID
	Address netip.AddrPort
	// Self marks the calling peer, whose handler is run directly.
	Self bool
	// Datagrams allows a call to go in datagrams while there is no connection.
	Datagrams bool
}

// Multiaddr is the target's address in libp2p's form.
func (t Target) Multiaddr() multiaddr.Multiaddr {
	converted, _ := manet.FromNetAddr(net.TCPAddrFromAddrPort(t.Address)) // every TCP address converts
	return converted
}

// Call sends a request and returns the response. The timeout applies once to the making
// of a connection, if there is none, and once to the response. It is extended while other calls are slow.
func (e *Endpoint) Call(ctx context.Context, to Target, method string, timeout time.Duration, body []byte) ([]byte, error) {
	request := envelope{Method: method, Body: body}
	start := time.Now()
	extended := e.latency.extend(start, timeout)
	if to.Self {
		if _, err := encodeFrame(request); err != nil {
			return nil, err
		}
		ctx, cancel := context.WithTimeout(ctx, extended)
		defer cancel()
		return e.dispatch(ctx, to.ID, request)
	}
	send := e.sendOverConnection
	if e.usesDatagrams(to) {
		send = e.sendInDatagrams
	}
	response, err := send(ctx, to, extended, request)
	if err != nil {
		return nil, err
	}
	e.latency.record(time.Now(), time.Since(start), timeout)
	if response.Error != "" {
		return nil, remoteError(method, response.Error)
	}
	return response.Body, nil
}

func (e *Endpoint) sendOverConnection(ctx context.Context, to Target, timeout time.Duration, request envelope) (response envelope, _ error) {
	frame, err := encodeFrame(request)
	if err != nil {
		return response, err
	}
	err = e.Exchange(ctx, to, CallProtocol, timeout, func(stream Stream) (err error) {
		if _, err := stream.Write(frame); err != nil {
			return err
		}
		response, err = readFrame(stream)
		return err
	})
	return response, err
}

// remoteError compares the whole text, so that a handler's own failure to call a third peer is not mistaken for this peer's.
func remoteError(method, text string) error {
	for _, known := range []error{unknownCall(method), ErrBusy} {
		if text == known.Error() {
			return known
		}
	}
	return errors.New(text)
}

// Exchange calls use with a stream of a protocol to another peer, and again if the first stream fails.
// The timeout applies as in Call. Any error is ErrBusy or ErrNoResponse.
func (e *Endpoint) Exchange(ctx context.Context, to Target, protocol string, timeout time.Duration, use func(Stream) error) (err error) {
	for range callAttempts {
		err = e.exchangeOnce(ctx, to, protocol, timeout, use)
		if err == nil || errors.Is(err, ErrBusy) {
			return err
		}
		if errors.Is(err, errTimedOut) || ctx.Err() != nil {
			break
		}
	}
	noRoomForConnection := errors.Is(err, &p2pnet.ConnError{Remote: true, ErrorCode: p2pnet.ConnResourceLimitExceeded})
	noRoomForStream := errors.Is(err, &p2pnet.StreamError{Remote: true, ErrorCode: p2pnet.StreamResourceLimitExceeded})
	if noRoomForConnection || noRoomForStream {
		return ErrBusy
	}
	return fmt.Errorf("%w: %w", ErrNoResponse, err)
}

func (e *Endpoint) exchangeOnce(ctx context.Context, to Target, protocol string, timeout time.Duration, use func(Stream) error) error {
	c, err := e.connect(ctx, to, timeout)
	if err != nil {
		return err
	}
	defer e.connections.release(c)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var s *stream
	if protocol == CallProtocol {
		s = c.streams.take()
	}
	if s == nil {
		s, err = openStream(ctx, c, protocol)
	}
	if err == nil {
		stopReset := context.AfterFunc(ctx, s.reset)
		err = use(s)
		if stopReset() && err == nil && protocol == CallProtocol {
			c.streams.put(s)
		} else {
			s.reset()
		}
	}
	if err != nil && ctx.Err() != nil {
		return errTimedOut
	}
	return err
}
