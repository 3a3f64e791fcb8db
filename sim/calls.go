package sim

import "time"

// These are a peer's limits and delays for calls.
const (
	// In a mesh of up to smallMesh peers, all have standing connections to each other. In a larger one, calls go in datagrams.
	smallMesh = 33
	// maxServing calls wait for the processor. Further callers hear that the peer is busy.
	maxServing     = 1024
	firstBusyDelay = 50 * time.Millisecond
	maxBusyDelay   = time.Second

	// datagramWork is what a call in datagrams costs the callee beyond Model.Call, with the repetitions of a caller that waits.
	datagramWork = 50 * time.Microsecond
	// A caller turns to a connection after datagramSilence. It waits for pendingTimeouts timeouts for a peer that says it is working.
	datagramSilence = 105 * time.Millisecond
	pendingTimeouts = 5

	// A new connection crosses the network handshakeTrips times before its first call.
	handshakeTrips = 8
)

// method is a kind of call. A caller repeats it to a busy peer for up to busyPatience.
type method struct{ timeout, busyPatience time.Duration }

// endpoint is a process's side of all calls.
type endpoint struct {
	// busyUntil is when its one processor will have done the work that is queued.
	busyUntil time.Duration
	serving   int
}

// spend queues work on a peer's processor, and calls then when it is done.
func (m *mesh) spend(p *peer, cost time.Duration, then func()) (waited time.Duration) {
	start := max(m.world.now(), p.busyUntil)
	p.busyUntil = start + cost
	p.load.spend(start, cost)
	m.world.after(p.node, p.busyUntil-m.world.now(), then)
	return start - m.world.now()
}

// connected reports whether two peers have a standing connection, or need none.
func (m *mesh) connected(caller, callee *peer) bool {
	return caller == callee || len(m.viewOf(caller.seen.side).live) <= smallMesh
}

// callCost is the callee's work for a call, without what is particular to the method.
func (m *mesh) callCost(caller, callee *peer) time.Duration {
	if m.connected(caller, callee) {
		return m.world.scenario.Model.Call
	}
	return m.world.scenario.Model.Call + datagramWork
}

// call runs handle on the callee, and then either answered or failed on the caller. A callee that fails is suspected, unless it was busy.
func call[T any](m *mesh, caller, callee *peer, kind method, handle func(reply func(T)), answered func(T), failed func(busy bool)) {
	deadline := m.world.now() + kind.busyPatience
	delay := firstBusyDelay
	var attempt func()
	attempt = func() {
		exchange(m, caller, callee, kind.timeout, handle, answered, func(busy bool) {
			if !busy {
				failed(false)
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

// waitFor returns how long a caller waits for a response, given the call's timeout.
func (m *mesh) waitFor(caller, callee *peer, timeout time.Duration) time.Duration {
	if refuses(callee.node, caller.node) {
		timeout = 2 * m.world.latency(caller.node, callee.node)
	}
	switch {
	case m.connected(caller, callee):
		return timeout
	case caller.reaches(callee.node):
		return pendingTimeouts * timeout
	default:
		return datagramSilence + timeout
	}
}

// exchange is one request and its response.
func exchange[T any](m *mesh, caller, callee *peer, timeout time.Duration, handle func(reply func(T)), answered func(T), failed func(busy bool)) {
	over := false
	m.world.after(caller.node, m.waitFor(caller, callee, timeout), func() {
		if over {
			return
		}
		over = true
		if caller.reaches(callee.node) {
			m.lateCalls++
		}
		m.suspect(caller, callee)
		failed(false)
	})
	if !caller.reaches(callee.node) {
		return
	}
	life := caller.life
	latency := m.world.latency(caller.node, callee.node)
	respond := func(deliver func()) {
		m.world.clock.After(latency, func() {
			if !over && caller.life == life && caller.side == callee.side {
				over = true
				deliver()
			}
		})
	}
	m.world.after(callee.node, latency, func() {
		if callee.serving >= maxServing {
			m.spend(callee, datagramWork, func() {})
			respond(func() { failed(true) })
			return
		}
		callee.serving++
		handle(func(answer T) {
			callee.serving--
			respond(func() { answered(answer) })
		})
	})
}

// query is a call whose content the simulator knows anyway, so that only its cost and its outcome matter.
func (m *mesh) query(caller, callee *peer, then func(answered bool)) {
	m.queryAtCost(caller, callee, m.callCost(caller, callee), then)
}

// queryOverConnection is query for the DHT, whose protocol needs a connection. In a large mesh, that is a new one.
func (m *mesh) queryOverConnection(caller, callee *peer, then func(answered bool)) {
	if m.connected(caller, callee) {
		m.query(caller, callee, then)
		return
	}
	model := m.world.scenario.Model
	m.world.after(caller.node, model.Handshake+handshakeTrips*m.world.latency(caller.node, callee.node), func() {
		m.queryAtCost(caller, callee, model.Handshake+model.Call, then)
	})
}

func (m *mesh) queryAtCost(caller, callee *peer, cost time.Duration, then func(answered bool)) {
	timeout := m.world.scenario.Peer.Timeout
	call(m, caller, callee, method{timeout, timeout},
		func(reply func(struct{})) { m.spend(callee, cost, func() { reply(struct{}{}) }) },
		func(struct{}) { then(true) },
		func(bool) { then(false) })
}
