package datagram

import (
	"context"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"
)

const (
	maxServing = 1024
	// An exchange is remembered for rememberFor after its last packet, which is longer than a caller's pauses.
	rememberFor   = 3 * time.Second
	maxRemembered = 2 * maxServing
)

type inboundKey struct {
	from peer.ID
	id   ID
}

// inbound is an exchange that another peer has started. The Endpoint's mutex guards it.
type inbound struct {
	assembly assembly
	heardAt  time.Time
	// served is nil until the request is whole, and is closed once response and tooLarge are set.
	served   chan struct{}
	response []byte
	tooLarge bool
}

// answer returns what the caller is to be told now.
func (in *inbound) answer() (kind, []byte) {
	select {
	case <-in.served:
	default:
		return kindPending, nil
	}
	if in.tooLarge {
		return kindNeedsConnection, nil
	}
	return kindResponse, in.response
}

func (e *Endpoint) receiveRequest(p part, from remote) {
	if answer, message, due := e.admit(p, from); due {
		e.send(from, p.ID, answer, message)
	}
}

// admit starts to serve a request that is now whole. It returns the answer to one that is repeated or refused.
func (e *Endpoint) admit(p part, from remote) (answer kind, message []byte, due bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	in := e.remember(inboundKey{from.id, p.ID})
	if in.served != nil {
		answer, message = in.answer()
		return answer, message, p.Number == p.Last // once for each repetition
	}
	request, whole := in.assembly.add(p)
	if !whole {
		return 0, nil, false
	}
	if e.serving >= maxServing || e.ctx.Err() != nil {
		return kindBusy, nil, true
	}
	e.serving++
	in.served = make(chan struct{})
	e.workers.Go(func() {
		e.finish(in, e.cfg.Serve(e.ctx, from.id, request))
		answer, message := in.answer()
		e.send(from, p.ID, answer, message)
	})
	return 0, nil, false
}

// remember finds or adds an exchange. The caller holds mu.
func (e *Endpoint) remember(key inboundKey) *inbound {
	in, known := e.inbound.Get(key)
	if !known {
		in = &inbound{}
		e.inbound.Add(key, in)
	}
	in.heardAt = time.Now()
	return in
}

func (e *Endpoint) finish(in *inbound, response []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.serving--
	in.tooLarge = len(response) > MaxSize
	if !in.tooLarge {
		in.response = response
	}
	close(in.served)
}

// ForgetOld frees the memory of the exchanges that their callers have finished with.
func (e *Endpoint) ForgetOld() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for {
		_, oldest, found := e.inbound.GetOldest()
		if !found || time.Since(oldest.heardAt) < rememberFor {
			return
		}
		e.inbound.RemoveOldest()
	}
}

// AwaitResponse returns the response to a request that has come in datagrams, for a caller that has given up on them and
// repeats it over a connection. It reports false if the request has not come, or its response was too large to keep.
func (e *Endpoint) AwaitResponse(ctx context.Context, from peer.ID, id ID) (response []byte, found bool) {
	e.mu.Lock()
	in, known := e.inbound.Get(inboundKey{from, id})
	known = known && in.served != nil
	e.mu.Unlock()
	if !known {
		return nil, false
	}
	select {
	case <-in.served:
		return in.response, !in.tooLarge
	case <-ctx.Done():
		return nil, false
	}
}
