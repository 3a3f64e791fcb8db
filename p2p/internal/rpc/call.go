package rpc

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/peerstore"
)

// callAttempts allows for a first attempt on a connection that has just died. Every method is safe to repeat.
const callAttempts = 2

var (
	// ErrNoResponse means that the peer could not be reached, or did not respond before the timeout.
	ErrNoResponse = errors.New("no response")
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
}

// Call sends a request and returns the response. The timeout is extended while other calls are slow.
func (e *Endpoint) Call(ctx context.Context, to Target, method string, timeout time.Duration, body []byte) ([]byte, error) {
	request := envelope{Method: method, Body: body}
	frame, err := encodeFrame(request)
	if err != nil {
		return nil, err
	}
	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, e.latency.extend(start, timeout))
	defer cancel()
	if to.Self {
		return e.dispatch(ctx, to.ID, request)
	}
	var response envelope
	for range callAttempts {
		response, err = e.roundTrip(ctx, to, frame)
		if err == nil || ctx.Err() != nil {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoResponse, err)
	}
	e.latency.record(time.Now(), time.Since(start), timeout)
	if response.Error != "" {
		return nil, remoteError(method, response.Error)
	}
	return response.Body, nil
}

// remoteError compares the whole text, so that a handler's own failure to call a third peer is not mistaken for ErrUnknownCall.
func remoteError(method, text string) error {
	if unknown := unknownCall(method); text == unknown.Error() {
		return unknown
	}
	return errors.New(text)
}

func (e *Endpoint) roundTrip(ctx context.Context, to Target, frame []byte) (response envelope, err error) {
	stream, err := e.openStream(ctx, to)
	if err != nil {
		return response, err
	}
	stopReset := context.AfterFunc(ctx, func() { _ = stream.Reset() })
	_, err = stream.Write(frame)
	if err == nil {
		response, err = readFrame(stream)
	}
	wasReset := !stopReset()
	switch {
	case err == nil && !wasReset:
		e.streams.put(to.ID, stream)
	case err != nil && wasReset:
		err = errors.New("timed out")
	case err != nil:
		_ = stream.Reset()
		e.streams.drop(func(id peer.ID, _ time.Time) bool { return id == to.ID }) // they share the failed connection
	}
	return response, err
}

// openStream returns an idle stream to a peer or a new one, and dials the peer if it must.
func (e *Endpoint) openStream(ctx context.Context, to Target) (p2pnet.Stream, error) {
	if idle := e.streams.take(to.ID); idle != nil {
		return idle, nil
	}
	if !e.Connected(to.ID) {
		e.host.Peerstore().AddAddr(to.ID, multiaddrOf(to.Address), peerstore.AddressTTL)
		e.swarm.Backoff().Clear(to.ID) // the member list decides which peers are worth dialling
		if _, err := e.swarm.DialPeer(ctx, to.ID); err != nil {
			return nil, err
		}
	}
	return e.host.NewStream(p2pnet.WithNoDial(ctx, "just connected"), to.ID, CallProtocol)
}

// Connected reports whether there is an open connection to a peer.
func (e *Endpoint) Connected(id peer.ID) bool { return e.swarm.Connectedness(id) == p2pnet.Connected }

// Disconnect closes the connections to a peer that have been open for at least minAge.
func (e *Endpoint) Disconnect(id peer.ID, minAge time.Duration) {
	for _, conn := range e.swarm.ConnsToPeer(id) {
		if time.Since(conn.Stat().Opened) >= minAge {
			_ = conn.Close()
		}
	}
}
