package sim

import (
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

// These are a peer's limits and delays for calls.
const (
	// In a mesh of up to smallMesh peers, all have standing connections to each other.
	smallMesh      = 33
	maxConnections = 512
	idleTimeout    = 10 * time.Second
	// handshakesAtOnce share the processor with calls. Up to maxAccepted wait, and further callers hear that the peer is busy.
	handshakesAtOnce = 32
	maxAccepted      = 512
	firstBusyDelay   = 50 * time.Millisecond
	maxBusyDelay     = time.Second

	// A new connection crosses the network acceptTrips times before its handshake can start, and handshakeTrips times more.
	acceptTrips    = 3
	handshakeTrips = 5
)

// method is a kind of call. A caller repeats it to a busy peer for up to busyPatience.
type method struct{ timeout, busyPatience time.Duration }

// endpoint is a process's side of all calls.
type endpoint struct {
	// busyUntil is when its one processor will have done the work that is queued.
	busyUntil time.Duration
	dialled   map[*peer]*connection
	accepted  *simplelru.LRU[*connection, struct{}]
	// handshaking counts the inbound handshakes that run, and waiting has those that do not yet.
	handshaking int
	waiting     []func()
}

// connection is one that a peer has dialled, or is dialling.
type connection struct {
	calleeLife   int
	open, closed bool
	usedAt       time.Duration
	waiters      []func(connected bool)
}

func (c *connection) usable(callee *peer, now time.Duration) bool {
	return c != nil && !c.closed && c.calleeLife == callee.life && (!c.open || now-c.usedAt < idleTimeout)
}

// spend queues work on a peer's processor, and calls then when it is done.
func (m *mesh) spend(p *peer, cost time.Duration, then func()) (waited time.Duration) {
	start := max(m.world.now(), p.busyUntil)
	p.busyUntil = start + cost
	p.load.spend(start, cost)
	m.world.after(p.node, p.busyUntil-m.world.now(), then)
	return start - m.world.now()
}

// call runs handle on the callee, and then either answered or failed on the caller. A callee that fails is suspected, unless it was busy.
func call[T any](m *mesh, caller, callee *peer, kind method, handle func(reply func(T)), answered func(T), failed func(busy bool)) {
	deadline := m.world.now() + kind.busyPatience
	delay := firstBusyDelay
	var attempt func()
	attempt = func() {
		m.connect(caller, callee, kind.timeout, func(connected bool) {
			if connected {
				exchange(m, caller, callee, kind.timeout, handle, answered, func() { failed(false) })
				return
			}
			pause := delay/2 + time.Duration(m.world.chance.Int64N(int64(delay)))
			delay = min(2*delay, maxBusyDelay)
			if m.world.now()+pause > deadline {
				failed(true)
			} else {
				m.world.after(caller.node, pause, attempt)
			}
		})
	}
	attempt()
}

// connect reports false if the callee is too busy to make a connection within the timeout.
// A callee that is out of reach is left to exchange, which takes as long to find that out.
func (m *mesh) connect(caller, callee *peer, timeout time.Duration, then func(connected bool)) {
	if caller == callee || !caller.reaches(callee.node) || len(m.viewOf(caller.seen.side).live) <= smallMesh {
		then(true)
		return
	}
	now := m.world.now()
	if theirs := callee.dialled[caller]; theirs.usable(caller, now) && theirs.open {
		theirs.usedAt = now
		then(true)
		return
	}
	c := caller.dialled[callee]
	if !c.usable(callee, now) {
		c = m.dial(caller, callee)
	}
	if c.open {
		c.usedAt = now
		callee.accepted.Get(c)
		then(true)
		return
	}
	over := false
	finish := func(connected bool) {
		if !over {
			over = true
			then(connected)
		}
	}
	c.waiters = append(c.waiters, finish)
	m.world.after(caller.node, timeout, func() { finish(false) })
}

func (m *mesh) dial(caller, callee *peer) *connection {
	w := m.world
	c := &connection{calleeLife: callee.life}
	if caller.dialled == nil {
		caller.dialled = map[*peer]*connection{}
	}
	caller.dialled[callee] = c
	callerLife := caller.life
	latency := w.latency(caller.node, callee.node)
	endAfter := func(delay time.Duration, connected bool) {
		w.clock.After(delay, func() {
			c.open = connected
			c.closed = c.closed || !connected
			c.usedAt = w.now()
			for _, waiter := range c.waiters {
				if caller.life == callerLife {
					waiter(connected)
				}
			}
			c.waiters = nil
		})
	}
	w.after(callee.node, acceptTrips*latency, func() {
		if callee.handshaking+len(callee.waiting) >= maxAccepted {
			endAfter(latency, false)
			return
		}
		callee.waiting = append(callee.waiting, func() {
			callee.adopt(c)
			endAfter(handshakeTrips*latency+w.scenario.Model.Handshake, true) // the caller's share of the work
		})
		m.shakeHands(callee)
	})
	return c
}

// shakeHands starts the waiting handshakes that the limit allows.
func (m *mesh) shakeHands(p *peer) {
	for p.handshaking < handshakesAtOnce && len(p.waiting) > 0 {
		done := p.waiting[0]
		p.waiting = p.waiting[1:]
		p.handshaking++
		p.load.handshakes++
		m.spend(p, m.world.scenario.Model.Handshake, func() {
			p.handshaking--
			done()
			m.shakeHands(p)
		})
	}
}

// adopt closes the least recently used connection if there are too many.
func (e *endpoint) adopt(c *connection) {
	if e.accepted == nil {
		e.accepted, _ = simplelru.NewLRU(maxConnections, func(old *connection, _ struct{}) { old.closed = true }) // the size is positive
	}
	e.accepted.Add(c, struct{}{})
}

// exchange is one request and its response on a connection.
func exchange[T any](m *mesh, caller, callee *peer, timeout time.Duration, handle func(reply func(T)), answered func(T), failed func()) {
	over := false
	latency := m.world.latency(caller.node, callee.node)
	if refuses(callee.node, caller.node) {
		timeout = 2 * latency
	}
	m.world.after(caller.node, timeout, func() {
		if over {
			return
		}
		over = true
		if caller.reaches(callee.node) {
			m.lateCalls++
		}
		m.suspect(caller, callee)
		failed()
	})
	if !caller.reaches(callee.node) {
		return
	}
	life := caller.life
	m.world.after(callee.node, latency, func() {
		handle(func(answer T) {
			m.world.clock.After(latency, func() {
				if !over && caller.life == life && caller.side == callee.side {
					over = true
					answered(answer)
				}
			})
		})
	})
}

// query is a call whose content the simulator knows anyway, so that only its cost and its outcome matter.
func (m *mesh) query(caller, callee *peer, then func(answered bool)) {
	timeout := m.world.scenario.Peer.Timeout
	call(m, caller, callee, method{timeout, timeout},
		func(reply func(struct{})) { m.spend(callee, m.world.scenario.Model.Call, func() { reply(struct{}{}) }) },
		func(struct{}) { then(true) },
		func(bool) { then(false) })
}
