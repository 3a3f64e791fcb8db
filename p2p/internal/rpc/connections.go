package rpc

import (
	"container/list"
	"context"
	"slices"
	"sync"
	"time"

	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
)

const (
	// idleTimeout is how long a connection stays open without a call. The side that dialled closes it, since only that
	// knows whether it wants to keep it. The other side does so only while it has more than spareConnections.
	idleTimeout      = 10 * time.Second
	spareConnections = 64
	// firstCallGrace keeps a new connection from being closed for another before its first call has arrived.
	firstCallGrace = time.Second
)

// connection is a yamux session with a peer that has shown the secret.
type connection struct {
	peer    peer.ID
	inbound bool
	session p2pnet.MuxedConn
	// public and proof are the peer's. They are checked again when a secret is retired.
	public, proof []byte
	streams       streamPool

	// The rest is guarded by connections.mu.
	openedAt, usedAt time.Time
	used             bool
	// calls counts those under way, in both directions.
	calls int
	// element is its place in connections.byUse, and nil once it has been removed.
	element *list.Element
}

// connections is the bounded set of an Endpoint's connections. It is safe for concurrent use.
type connections struct {
	limit int

	mu     sync.Mutex
	byPeer map[peer.ID][]*connection // the newest last
	byUse  list.List                 // the least recently used first
}

func newConnections(limit int) *connections {
	return &connections{limit: limit, byPeer: map[peer.ID][]*connection{}}
}

// all yields the least recently used first. The caller holds mu, and may remove the one that it was given.
func (s *connections) all(yield func(*connection) bool) {
	for element := s.byUse.Front(); element != nil; {
		c, _ := element.Value.(*connection)
		element = element.Next()
		if !yield(c) {
			return
		}
	}
}

// findRoom reports whether there is room for one more connection, and which must go for it, if any. The caller holds mu.
func (s *connections) findRoom() (evict *connection, found bool) {
	if s.byUse.Len() < s.limit {
		return nil, true
	}
	for c := range s.all {
		if c.calls == 0 && (c.used || time.Since(c.openedAt) >= firstCallGrace) {
			return c, true
		}
	}
	return nil, false
}

func (s *connections) hasRoom() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, found := s.findRoom()
	return found
}

// add fails if all connections are in use. The caller closes the one that was evicted.
func (s *connections) add(c *connection) (evicted *connection, added bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	evicted, added = s.findRoom()
	if !added {
		return nil, false
	}
	if evicted != nil {
		s.remove(evicted)
	}
	c.openedAt = time.Now()
	c.usedAt = c.openedAt
	c.element = s.byUse.PushBack(c)
	s.byPeer[c.peer] = append(s.byPeer[c.peer], c)
	return evicted, true
}

// remove requires that the caller holds mu.
func (s *connections) remove(c *connection) {
	s.byUse.Remove(c.element)
	c.element = nil
	s.byPeer[c.peer] = slices.DeleteFunc(s.byPeer[c.peer], func(other *connection) bool { return other == c })
	if len(s.byPeer[c.peer]) == 0 {
		delete(s.byPeer, c.peer)
	}
}

// acquireTo counts a call on the newest connection to a peer, and returns that connection or nil.
func (s *connections) acquireTo(id peer.ID) *connection {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range slices.Backward(s.byPeer[id]) {
		if !c.session.IsClosed() {
			c.calls++
			return c
		}
	}
	return nil
}

// acquire counts a call on a connection, which then does not count as idle.
func (s *connections) acquire(c *connection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.calls++
}

func (s *connections) release(c *connection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c.calls--
	s.markUsed(c)
}

// touch records a use that was not counted as a call.
func (s *connections) touch(c *connection) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.markUsed(c)
}

// markUsed requires that the caller holds mu.
func (s *connections) markUsed(c *connection) {
	c.used = true
	c.usedAt = time.Now()
	if c.element != nil {
		s.byUse.MoveToBack(c.element)
	}
}

// close may be called more than once for a connection.
func (s *connections) close(c *connection) {
	s.mu.Lock()
	listed := c.element != nil
	if listed {
		s.remove(c)
	}
	s.mu.Unlock()
	if listed {
		_ = c.session.Close()
	}
}

// closeIf calls matches with mu held, for the least recently used connection first.
func (s *connections) closeIf(matches func(*connection) bool) {
	var matching []*connection
	s.mu.Lock()
	for c := range s.all {
		if matches(c) {
			s.remove(c)
			matching = append(matching, c)
		}
	}
	s.mu.Unlock()
	for _, c := range matching {
		_ = c.session.Close()
	}
}

// adopt serves a new connection until it is closed, or closes it at once if there is no room.
func (e *Endpoint) adopt(c *connection) error {
	evicted, added := e.connections.add(c)
	if !added {
		_ = c.session.CloseWithError(p2pnet.ConnResourceLimitExceeded)
		return ErrBusy
	}
	if evicted != nil {
		e.workers.Go(func() { _ = evicted.session.CloseWithError(p2pnet.ConnResourceLimitExceeded) })
	}
	e.workers.Go(func() {
		defer e.connections.close(c)
		defer context.AfterFunc(e.ctx, func() { e.connections.close(c) })()
		e.serveConnection(c)
	})
	return nil
}

// Connected reports whether there is a connection to a peer.
func (e *Endpoint) Connected(id peer.ID) bool {
	e.connections.mu.Lock()
	defer e.connections.mu.Unlock()
	return len(e.connections.byPeer[id]) > 0
}

// Disconnect closes the connections to a peer that have been open for at least minAge.
func (e *Endpoint) Disconnect(id peer.ID, minAge time.Duration) {
	if e.Connected(id) {
		e.connections.closeIf(func(c *connection) bool { return c.peer == id && time.Since(c.openedAt) >= minAge })
	}
}

// CloseIdle closes the streams and connections that have not been used lately, except for one connection to each peer to keep.
func (e *Endpoint) CloseIdle(keep []peer.ID) {
	e.datagrams.ForgetOld()
	s := e.connections
	var expired []*stream
	s.closeIf(func(c *connection) bool {
		expired = append(expired, c.streams.takeExpired()...)
		if c.calls > 0 || time.Since(c.usedAt) < idleTimeout {
			return false
		}
		if slices.Contains(keep, c.peer) {
			// Of two peers that have dialled each other, the one with the greater ID closes its connection.
			return !c.inbound && len(s.byPeer[c.peer]) > 1 && e.id > c.peer
		}
		return !c.inbound || s.byUse.Len() > spareConnections
	})
	for _, idle := range expired {
		idle.reset()
	}
}
