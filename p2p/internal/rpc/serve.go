package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
)

const serveTimeout = 30 * time.Second

// Handler serves one method. The request and the response are CBOR.
type Handler func(ctx context.Context, from peer.ID, request []byte) ([]byte, error)

// StreamHandler serves one request of another protocol, without waiting for anything but the stream.
// It is called again for the next request until it returns an error, which is io.EOF for an orderly end.
type StreamHandler func(from peer.ID, stream Stream) error

// Handle registers the handler of a method. Until then, a call of it fails with ErrUnknownCall.
func (e *Endpoint) Handle(method string, handler Handler) {
	e.handlersMu.Lock()
	defer e.handlersMu.Unlock()
	e.handlers[method] = handler
}

// HandleStream registers the handler of a protocol that shares the connections of calls. Call it only before Start.
func (e *Endpoint) HandleStream(protocol string, handler StreamHandler) {
	e.protocols.AddHandler(protocol, nil)
	e.streamHandlers[protocol] = handler
}

// Protocols lists those that the endpoint serves on its connections.
func (e *Endpoint) Protocols() []string { return e.protocols.Protocols() }

func (e *Endpoint) serveConnection(c *connection) {
	for {
		inbound, err := c.session.AcceptStream()
		if err != nil {
			return
		}
		if !e.streams.tryAcquire() {
			_ = inbound.ResetWithError(p2pnet.StreamResourceLimitExceeded)
			continue
		}
		e.workers.Go(func() {
			defer e.streams.release()
			if err := e.serveStream(c, inbound); errors.Is(err, io.EOF) {
				_ = inbound.Close()
			} else {
				_ = inbound.Reset()
			}
		})
	}
}

// serveStream serves one request after another, until the stream ends, fails or stays idle.
func (e *Endpoint) serveStream(c *connection, inbound p2pnet.MuxedStream) error {
	if err := inbound.SetDeadline(time.Now().Add(closeAfter)); err != nil {
		return err
	}
	protocol, _, err := e.protocols.Negotiate(inbound)
	for err == nil {
		if protocol == CallProtocol {
			err = e.serveCall(c, inbound)
		} else {
			err = e.streamHandlers[protocol](c.peer, inbound)
		}
		if err == nil {
			e.connections.touch(c)
			err = inbound.SetDeadline(time.Now().Add(closeAfter))
		}
	}
	return err
}

func (e *Endpoint) serveCall(c *connection, inbound p2pnet.MuxedStream) error {
	// The connection is in use from the request's first byte, since a large one may take a while.
	var first [1]byte
	if _, err := io.ReadFull(inbound, first[:]); err != nil {
		return err
	}
	e.connections.acquire(c)
	defer e.connections.release(c)
	request, err := readFrame(io.MultiReader(bytes.NewReader(first[:]), inbound))
	if err != nil {
		return err
	}
	frame := e.serveOnce(c.peer, request)
	if err := inbound.SetDeadline(time.Now().Add(serveTimeout)); err != nil {
		return err
	}
	_, err = inbound.Write(frame)
	return err
}

// serve returns the frame of the response.
func (e *Endpoint) serve(ctx context.Context, from peer.ID, request envelope) (frame []byte) {
	if !e.calls.tryAcquire() {
		return errorFrame(ErrBusy)
	}
	defer e.calls.release()
	ctx, cancel := context.WithTimeout(ctx, serveTimeout)
	defer cancel()
	body, err := e.dispatch(ctx, from, request)
	if err == nil {
		frame, err = encodeFrame(envelope{Body: body})
	}
	if err != nil {
		return errorFrame(err)
	}
	return frame
}

// errorFrame is nil for a text that is too long to send, and the caller then times out.
func errorFrame(err error) []byte {
	frame, _ := encodeFrame(envelope{Error: strings.ToValidUTF8(err.Error(), "?")})
	return frame
}

func (e *Endpoint) dispatch(ctx context.Context, from peer.ID, request envelope) ([]byte, error) {
	e.handlersMu.RLock()
	handler, known := e.handlers[request.Method]
	e.handlersMu.RUnlock()
	if !known {
		return nil, unknownCall(request.Method)
	}
	return handler(ctx, from, request.Body)
}

func unknownCall(method string) error { return fmt.Errorf("%w %.64q", ErrUnknownCall, method) }
