package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	// A coordinator goes through its member list and its distribution tree for each report.
	callPerPeer = 20 * time.Nanosecond
	// rankedAhead is how many peers are ranked for a blob before a caller's suspects are left out.
	rankedAhead = 8
)

// hostedTree is a blob's distribution tree in its coordinator.
type hostedTree struct {
	wave.Wave
	epoch int
	// waiting are the reports that wait for the DHT.
	waiting []func()
}

// load is a peer's work as a coordinator.
type load struct {
	reports int
	// second is the second of simulated time that inSecond and busy are counted for.
	second         time.Duration
	inSecond, peak int
	busy, peakBusy time.Duration
	longestWait    time.Duration
}

func (l *load) count(at, cost, waited time.Duration) {
	if second := at.Truncate(time.Second); second != l.second {
		l.second = second
		l.inSecond = 0
		l.busy = 0
	}
	l.reports++
	l.inSecond++
	l.busy += cost
	l.peak = max(l.peak, l.inSecond)
	l.peakBusy = max(l.peakBusy, l.busy)
	l.longestWait = max(l.longestWait, waited)
}

// coordinators returns a blob's coordinator and its successors, among the peers that p does not suspect.
func (m *mesh) coordinators(p *peer, b *blob) []string {
	v := m.viewOf(p.seen.side)
	if v.ranked[b] == nil {
		v.ranked[b] = rank.First(b.digest, v.names, rankedAhead)
	}
	names := v.ranked[b]
	if suspects := len(m.suspectsOf(p)); suspects > 0 {
		if suspects+wave.Successors > rankedAhead {
			names = rank.First(b.digest, v.names, suspects+wave.Successors)
		}
		names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return m.suspects(p, m.named(name)) })
	}
	return names[:min(len(names), wave.Successors)]
}

// consult sends a report to the first of the coordinators that answers in time, or to p itself if none does.
func (m *mesh) consult(p *peer, coordinators []string, b *blob, r wave.Report, then func(wave.Advice)) {
	if len(coordinators) == 0 || coordinators[0] == p.name {
		m.receive(p, b, r, then)
		return
	}
	c := m.named(coordinators[0])
	call(m, p, c, r.Patience(m.world.scenario.Peer.Timeout),
		func(reply func(wave.Advice)) { m.receive(c, b, r, reply) },
		then,
		func() { m.consult(p, coordinators[1:], b, r, then) })
}

// receive queues a report at a coordinator, which takes one at a time.
func (m *mesh) receive(c *peer, b *blob, r wave.Report, reply func(wave.Advice)) {
	cost := m.world.scenario.Model.Call + time.Duration(len(m.viewOf(c.seen.side).live))*callPerPeer
	start := max(m.world.now(), c.busyUntil)
	c.busyUntil = start + cost
	c.load.count(start, cost, start-m.world.now())
	m.world.after(c.node, c.busyUntil-m.world.now(), func() {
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
	takes := m.lookupTime()
	m.world.after(c.node, min(takes, wave.LookupPatience), func() {
		if takes <= wave.LookupPatience {
			for _, holder := range m.find(c, b) {
				if c.sees(holder.node) {
					w.AddHolders(m.world.clock.Time(), []wave.Holder{{Peer: holder.name, Zone: holder.zone.name}})
				}
			}
		}
		waiting := w.waiting
		w.waiting = nil
		for _, advise := range waiting {
			advise()
		}
	})
}
