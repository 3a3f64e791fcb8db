package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/multiformats/go-multistream"
)

var errTimedOut = errors.New("timed out")

// dial is the making of one connection. Calls share it, and it has a timeout of its
// own, so that the work of a slow handshake is not lost with the call that began it.
type dial struct {
	cancel context.CancelFunc
	// waiting counts the calls, and is guarded by Endpoint.dialsMu.
	waiting int
	// reached means that the peer's kernel has accepted the socket, and answered that its process has.
	reached, answered atomic.Bool

	done chan struct{}
	made *connection
	err  error
}

// connect returns a connection to a peer, which the caller must release. If there is
// none in time, the error is ErrBusy for a peer that has shown that it is running.
func (e *Endpoint) connect(ctx context.Context, to Target, timeout time.Duration) (*connection, error) {
	if c := e.connections.acquireTo(to.ID); c != nil {
		return c, nil
	}
	d, err := e.joinDial(to)
	if err != nil {
		return nil, err
	}
	defer e.leaveDial(to, d)
	timer := time.NewTimer(timeout)
	defer timer.Stop()
	select {
	case <-d.done:
	case <-timer.C:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if c := e.connections.acquireTo(to.ID); c != nil {
		return c, nil
	}
	select {
	case <-d.done:
		if d.err != nil {
			return nil, d.err
		}
		// The peer has closed the new connection. Using it tells whether that was for lack of room.
		e.connections.acquire(d.made)
		return d.made, nil
	default:
	}
	if d.answered.Load() {
		return nil, ErrBusy
	}
	return nil, errTimedOut
}

func (e *Endpoint) joinDial(to Target) (*dial, error) {
	e.dialsMu.Lock()
	defer e.dialsMu.Unlock()
	if e.ctx.Err() != nil {
		return nil, net.ErrClosed
	}
	d := e.dials[to.ID]
	if d != nil {
		d.waiting++
		return d, nil
	}
	if len(e.dials) >= e.maxDials || !e.connections.hasRoom() {
		return nil, ErrBusy
	}
	ctx, cancel := context.WithTimeout(e.ctx, handshakeTimeout)
	d = &dial{cancel: cancel, waiting: 1, done: make(chan struct{})}
	e.dials[to.ID] = d
	e.workers.Go(func() {
		defer cancel()
		d.err = e.dial(ctx, to, d)
		e.dialsMu.Lock()
		e.forgetDial(to, d)
		e.dialsMu.Unlock()
		close(d.done)
		if d.err != nil && d.answered.Load() && !errors.Is(d.err, ErrBusy) && e.ctx.Err() == nil {
			e.cfg.OnHandshakeFailed(to.ID)
		}
	})
	return d, nil
}

// leaveDial ends a dial that has reached nobody and that no call waits for. The next
// call then sends a packet at once, and does not wait for the kernel's next retransmission.
func (e *Endpoint) leaveDial(to Target, d *dial) {
	e.dialsMu.Lock()
	defer e.dialsMu.Unlock()
	d.waiting--
	if d.waiting == 0 && !d.reached.Load() {
		d.cancel()
		e.forgetDial(to, d)
	}
}

// forgetDial leaves a later dial to the same peer alone. The caller holds dialsMu.
func (e *Endpoint) forgetDial(to Target, d *dial) {
	if e.dials[to.ID] == d {
		delete(e.dials, to.ID)
	}
}

func (e *Endpoint) dial(ctx context.Context, to Target, d *dial) (err error) {
	socket, err := e.cfg.Network.Dial(ctx, to.Address.String(), nil)
	if err != nil {
		return err
	}
	d.reached.Store(true)
	setSocketOptions(socket)
	keepOpen := context.AfterFunc(ctx, func() { _ = socket.Close() })
	defer func() {
		if keepOpen() && err != nil {
			_ = socket.Close()
		}
	}()
	err = multistream.SelectProtoOrFail(SecurityProtocol, socket)
	if errors.Is(err, multistream.ErrNotSupported[string]{}) {
		return ErrBusy
	}
	if err != nil {
		return fmt.Errorf("negotiating with %s: %w", to.Address, err)
	}
	d.answered.Store(true)
	c, err := e.security.upgrade(ctx, socket, to.ID)
	if err != nil {
		return fmt.Errorf("handshake with %s: %w", to.Address, err)
	}
	d.made = c
	return e.adopt(c)
}
