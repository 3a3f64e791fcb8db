package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	// A coordinator goes through its distribution tree, which may have every peer, to find a caller a source.
	callPerPeer = 40 * time.Nanosecond
	// maxCoordinators is how many peers in rendezvous order may coordinate a blob for one caller.
	maxCoordinators = 6
	// A download without a source waits for a busy coordinator for busyTimeouts timeouts. Others report again after busyInterval.
	busyTimeouts = 25
	busyInterval = 2 * time.Second
)

// hostedTree is a blob's distribution tree in its coordinator.
type hostedTree struct {
	wave.Wave
	epoch int
	// waiting are the reports that wait for the DHT.
	waiting []func()
}

// load is a peer's work in answering calls.
type load struct {
	reports int
	// second is the second of simulated time that inSecond and busy are counted for.
	second         time.Duration
	inSecond, peak int
	busy, peakBusy time.Duration
	longestWait    time.Duration
}

func (l *load) spend(at, cost time.Duration) {
	if second := at.Truncate(time.Second); second != l.second {
		l.second = second
		l.inSecond = 0
		l.busy = 0
	}
	l.busy += cost
	l.peakBusy = max(l.peakBusy, l.busy)
}

// countReport follows the spend for a report.
func (l *load) countReport(waited time.Duration) {
	l.reports++
	l.inSecond++
	l.peak = max(l.peak, l.inSecond)
	l.longestWait = max(l.longestWait, waited)
}

// consult sends a report to the first of the candidates that answers, or to p itself if none does. tried counts those that have failed.
func (m *mesh) consult(p *peer, candidates []string, tried int, b *blob, r wave.Report, then func(wave.Advice, error)) {
	advised := func(advice wave.Advice) { then(advice, nil) }
	if tried == wave.Successors {
		// The other candidates were pinged meanwhile, and the first to answer stands in.
		candidates = slices.DeleteFunc(slices.Clone(candidates), func(name string) bool { return !p.reaches(m.named(name).node) })
	}
	if len(candidates) == 0 || candidates[0] == p.name || tried > wave.Successors {
		m.receive(p, p, b, r, advised)
		return
	}
	c := m.named(candidates[0])
	timeout := r.Patience(m.world.scenario.Peer.Timeout)
	kind := method{timeout, timeout}
	if r.State == wave.Seeking {
		kind.busyPatience = busyTimeouts * timeout
	}
	call(m, p, c, kind, func(reply func(wave.Advice)) { m.receive(c, p, b, r, reply) }, advised, func(busy bool) {
		if busy && r.State != wave.Seeking {
			then(wave.Advice{Next: busyInterval}, errUnavailable)
		} else {
			m.consult(p, candidates[1:], tried+1, b, r, then)
		}
	})
}

// receive queues a report at a coordinator.
func (m *mesh) receive(c, from *peer, b *blob, r wave.Report, reply func(wave.Advice)) {
	cost := m.callCost(from, c)
	if r.State == wave.Seeking {
		cost += time.Duration(len(m.viewOf(c.seen.side).live)) * callPerPeer
	}
	waited := m.spend(c, cost, func() {
		w := m.hosted(c, b)
		for _, s := range m.suspectsOf(c) {
			if s.name != r.Parent && s.name != r.Peer && w.Holds(s.name) {
				r.Avoid = append(slices.Clip(r.Avoid), s.name)
			}
		}
		advise := func() { reply(w.Advise(m.world.clock.Time(), r)) }
		if !w.NeedsLookup(m.world.clock.Time(), r) {
			advise()
			return
		}
		w.waiting = append(w.waiting, advise)
		if len(w.waiting) == 1 {
			m.lookUp(c, b, w)
		}
	})
	c.load.countReport(waited)
}

func (m *mesh) hosted(c *peer, b *blob) *hostedTree {
	w := c.trees[b]
	if w == nil || w.waiting == nil && w.Empty(m.world.clock.Time()) {
		w = &hostedTree{epoch: m.epoch}
		c.trees[b] = w
	}
	if w.epoch != m.epoch {
		w.epoch = m.epoch
		for _, n := range m.world.nodes {
			if !c.sees(n) {
				w.Forget(n.name)
			}
		}
	}
	return w
}

func (m *mesh) lookUp(c *peer, b *blob, w *hostedTree) {
	m.findInDHT(c, b, wave.LookupPatience, func(holders []*peer) {
		for _, holder := range holders {
			if c.sees(holder.node) {
				w.AddHolders(m.world.clock.Time(), []wave.Holder{{Peer: holder.name, Zone: holder.zone.name}})
			}
		}
		waiting := w.waiting
		w.waiting = nil
		for _, advise := range waiting {
			advise()
		}
	})
}
