package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/datagram"
)

// ReceiveDatagram handles a packet for which datagram.IsPacket is true. It does not wait.
func (e *Endpoint) ReceiveDatagram(packet []byte, source netip.AddrPort) {
	e.datagrams.Receive(packet, source)
}

func (e *Endpoint) usesDatagrams(to Target) bool {
	return to.Datagrams && !e.Connected(to.ID) && !e.datagrams.Blocked()
}

// sendInDatagrams makes a call without a connection if it can, and otherwise with one.
func (e *Endpoint) sendInDatagrams(ctx context.Context, to Target, timeout time.Duration, request envelope) (envelope, error) {
	request.ID = datagram.NewID()
	frame, err := encodeFrame(request)
	if err != nil {
		return envelope{}, err
	}
	// A peer that keeps saying that it is serving the request has a queue, and is not dead.
	limited, cancel := context.WithTimeout(ctx, maxExtension*timeout)
	defer cancel()
	response, err := e.datagrams.Exchange(limited, to.ID, request.ID, frame)
	switch {
	case err == nil:
		return readFrame(bytes.NewReader(response))
	case errors.Is(err, datagram.ErrBusy):
		return envelope{}, ErrBusy
	case limited.Err() != nil:
		return envelope{}, fmt.Errorf("%w: %w", ErrNoResponse, errTimedOut)
	}
	unanswered := errors.Is(err, datagram.ErrUnanswered)
	reply, err := e.sendOverConnection(ctx, to, timeout, request)
	if unanswered && err == nil {
		e.datagrams.NoteBlocked()
	}
	return reply, err
}

func (e *Endpoint) serveDatagrams(ctx context.Context, from peer.ID, frame []byte) []byte {
	request, err := readFrame(bytes.NewReader(frame))
	if err != nil {
		return errorFrame(err)
	}
	return e.serve(ctx, from, request)
}

// serveOnce is serve for a request on a connection, which may have come in datagrams before.
func (e *Endpoint) serveOnce(from peer.ID, request envelope) []byte {
	if request.ID != 0 {
		if frame, found := e.datagrams.AwaitResponse(e.ctx, from, request.ID); found {
			return frame
		}
	}
	return e.serve(e.ctx, from, request)
}
