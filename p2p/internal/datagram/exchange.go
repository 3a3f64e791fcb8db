package datagram

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

const (
	// A request is sent up to tries times in a row without an answer, so a caller turns to a connection after about 100 ms.
	tries         = 3
	answerTimeout = 35 * time.Millisecond
	// While a request is being served, the caller repeats it in case the response is lost, after pauses that double up to maxPause.
	maxPause = 400 * time.Millisecond
	// After blockedAfter calls that only a connection could make, datagrams are left alone for blockedFor.
	blockedAfter = 3
	blockedFor   = time.Minute
)

var (
	// ErrUnanswered means that the other side has been silent. It may have received the request.
	ErrUnanswered = errors.New("no datagram has come in answer")
	// ErrNeedsConnection means that the request or the response has more than MaxSize bytes, or that either side does not list the other.
	ErrNeedsConnection = errors.New("the exchange needs a connection")
	// ErrBusy means that the other side has no room for the request.
	ErrBusy = errors.New("busy")
)

// outbound is an exchange that this peer has started. The Endpoint's mutex guards it.
type outbound struct {
	to       peer.ID
	assembly assembly
	// pending is notified when the other side says that it is still serving the request.
	pending loop.Signal
	// response and err are set before done is closed.
	response []byte
	err      error
	done     chan struct{}
}

// NewID returns the ID for an exchange. It is never 0.
func NewID() ID { return ID(rand.Uint64() | 1) }

// Exchange sends a request and returns the response. It repeats the request after about answerTimeout
// without an answer, and goes on for as long as the other side says that it is serving it, or until ctx ends.
func (e *Endpoint) Exchange(ctx context.Context, to peer.ID, id ID, request []byte) ([]byte, error) {
	address, isMember := e.cfg.Link.AddressOf(to)
	if !isMember || len(request) > MaxSize {
		return nil, ErrNeedsConnection
	}
	exchange := e.begin(id, to)
	defer e.end(id)
	pause := answerTimeout
	for unanswered := 0; unanswered < tries; {
		e.send(remote{to, address}, id, kindRequest, request)
		unanswered++
		// Requests that were lost in one burst must not come back in one.
		next := time.After(answerTimeout*3/4 + rand.N(answerTimeout/2+1))
		for waiting := true; waiting; {
			select {
			case <-exchange.done:
				return exchange.response, exchange.err
			case <-ctx.Done():
				return nil, ctx.Err()
			case <-exchange.pending:
				unanswered = 0
				pause = min(2*pause, maxPause)
				next = time.After(pause)
			case <-next:
				waiting = false
			}
		}
	}
	return nil, ErrUnanswered
}

func (e *Endpoint) begin(id ID, to peer.ID) *outbound {
	exchange := &outbound{to: to, pending: loop.NewSignal(), done: make(chan struct{})}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.outbound[id] = exchange
	return exchange
}

func (e *Endpoint) end(id ID) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.outbound, id)
}

func (e *Endpoint) receiveAnswer(p part) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.blockedInARow = 0 // even a late answer shows that datagrams get through
	exchange := e.outbound[p.ID]
	if exchange == nil || exchange.to != peer.ID(p.From) {
		return
	}
	switch p.Kind {
	case kindResponse:
		response, whole := exchange.assembly.add(p)
		if !whole {
			return
		}
		exchange.response = response
	case kindPending:
		exchange.pending.Notify()
		return
	case kindBusy:
		exchange.err = ErrBusy
	case kindNeedsConnection:
		exchange.err = ErrNeedsConnection
	default:
		return
	}
	delete(e.outbound, p.ID)
	close(exchange.done)
}

// NoteBlocked records that a peer which left datagrams unanswered did answer over a connection.
func (e *Endpoint) NoteBlocked() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.blockedInARow++
	e.blockedAt = time.Now()
}

// Blocked reports whether a firewall seems to drop this peer's datagrams, so that trying them would only delay a call.
func (e *Endpoint) Blocked() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.blockedInARow >= blockedAfter && time.Since(e.blockedAt) < blockedFor
}
