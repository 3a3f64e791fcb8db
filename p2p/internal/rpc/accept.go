package rpc

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/multiformats/go-multistream"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

const (
	acceptRetryDelay = 100 * time.Millisecond
	// A handshake that takes longer than handshakeTurn is waiting for the other side, and lets the next one start.
	handshakeTurn = 100 * time.Millisecond
)

func (e *Endpoint) accept() {
	for e.sockets.acquire(e.ctx) {
		socket, err := e.listener.Accept()
		if err != nil {
			e.sockets.release()
			if errors.Is(err, net.ErrClosed) || !loop.Sleep(e.ctx, acceptRetryDelay) {
				return
			}
			continue
		}
		e.workers.Go(func() {
			defer e.sockets.release()
			setSocketOptions(socket)
			if err := e.admit(socket); err != nil {
				_ = socket.Close()
			}
		})
	}
}

// admit answers the negotiation of the security protocol at once, which costs little and shows
// the caller that this process runs. A busy peer refuses the protocol. The handshake itself may have to wait.
func (e *Endpoint) admit(socket net.Conn) error {
	ctx, cancel := context.WithTimeout(e.ctx, handshakeTimeout)
	defer cancel()
	keepOpen := context.AfterFunc(ctx, func() { _ = socket.Close() })
	defer keepOpen()
	offer := multistream.NewMultistreamMuxer[string]()
	if e.connections.hasRoom() && e.accepted.tryAcquire() {
		defer e.accepted.release()
		offer.AddHandler(SecurityProtocol, nil)
	}
	if _, _, err := offer.Negotiate(socket); err != nil {
		return err
	}
	if !e.handshakes.acquire(ctx) {
		return ctx.Err()
	}
	endTurn := sync.OnceFunc(e.handshakes.release)
	defer endTurn()
	defer time.AfterFunc(handshakeTurn, endTurn).Stop()
	c, err := e.security.upgrade(ctx, socket, "")
	if err != nil {
		return err
	}
	return e.adopt(c)
}
