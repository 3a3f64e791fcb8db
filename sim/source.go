package sim

import (
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

// connectTrips is how often a request to another peer crosses the network before bytes flow: TCP, TLS and the request.
const connectTrips = 6

func (d *download) begin(parent *peer, state wave.State) {
	d.parent = parent
	d.source = source{from: d.offset(), shown: d.sequence}
	d.reportRegularly(state, pacing.FirstReportAfter)
}

func (d *download) disconnect() {
	d.m.world.close(d.transfer)
	d.stalledFor()
	d.leaveParent()
	d.turn++
	d.transfer = nil
}

func (d *download) leaveParent() {
	if parent := d.follows; parent != nil {
		parent.children = remove(parent.children, d)
		parent.asking = remove(parent.asking, d)
		d.follows = nil
	}
}

// follow asks a peer for the rest of the blob.
func (d *download) follow(parent *peer) {
	m := d.m
	d.begin(parent, wave.Following)
	d.after(connectTrips*m.world.latency(d.p.node, parent.node), func() {
		switch theirs := parent.incoming(d.blob); {
		case !d.p.reaches(parent.node):
			d.loseParent(!refuses(parent.node, d.p.node))
		case parent.blobs[d.blob]:
			d.read(nil)
		case theirs == nil:
			d.exclude()
		case theirs.mayServe(d):
			theirs.addChild(d)
		default:
			// The request may have overtaken the advice that made the other its parent.
			d.follows = theirs
			theirs.asking = append(theirs.asking, d)
			d.after(m.world.scenario.Peer.Timeout, func() {
				if d.transfer == nil && d.follows != nil {
					d.exclude()
				}
			})
		}
	})
}

func (d *download) addChild(child *download) {
	child.leaveParent()
	if !child.p.reaches(d.p.node) {
		child.loseParent(true)
		return
	}
	child.follows = d
	d.children = append(d.children, child)
	child.read(&d.buffer)
	if !child.background {
		d.raisePriority()
	}
}

// read starts the transfer. from is the parent's buffer if the parent is still downloading, and otherwise nil.
func (d *download) read(from *flow.Buffer) {
	m, p, parent := d.m, d.p, d.parent
	t := &transfer{Flow: flow.Flow{From: from, Into: &d.buffer, Done: d.complete}, to: p.node, broken: d.loseUpstream}
	ends := []*peer{p}
	background := d.background
	if parent != nil {
		t.from = parent.node
		t.broken = d.loseParent
		ends = append(ends, parent)
		if background {
			t.Links = append(t.Links, parent.paceUp)
		}
	}
	if background {
		t.Links = append(t.Links, p.paceDown)
	}
	note := func(change int) {
		for _, end := range ends {
			end.reading[d.blob] += change
			if end.reading[d.blob] == 0 {
				delete(end.reading, d.blob)
			}
			if !background {
				m.noteForeground(end, change)
			}
		}
	}
	note(+1)
	d.transfer = t
	t.closed = func() { note(-1) }
	m.world.begin(t)
}

// raisePriority takes the cap off a background download that a runtime now waits for, and off those that feed it.
func (d *download) raisePriority() {
	if !d.background {
		return
	}
	d.background = false
	if t := d.transfer; t != nil && t.open {
		d.m.world.close(t)
		d.read(t.From)
		if d.follows != nil {
			d.follows.raisePriority()
		}
	}
}

// cutOff handles a parent's refusal to continue. A parent that has delivered some bytes may be chosen again.
func (d *download) cutOff() {
	next := d.exclude
	if d.offset() > d.from {
		next = d.findSource
	}
	d.disconnect()
	d.after(d.m.world.latency(d.p.node, d.parent.node), next)
}

// loseParent notices a reset at once, and a hung connection once a request to the parent has also timed out.
func (d *download) loseParent(timesOut bool) {
	if !timesOut {
		d.cutOff()
		return
	}
	d.leaveParent()
	d.after(pacing.AskAfter+d.m.world.scenario.Peer.Timeout*3/2, func() {
		d.m.suspect(d.p, d.parent)
		d.exclude()
	})
}

func (d *download) exclude() {
	if !slices.Contains(d.avoid, d.parent.name) {
		d.avoid = append(d.avoid, d.parent.name)
	}
	d.findSource()
}

// lead reads from upstream.
func (d *download) lead() {
	m := d.m
	d.begin(nil, wave.Leading)
	d.after(m.world.requestTime(), func() {
		switch m.world.upstreamFor(d.p.node) {
		case scenario.Down:
			d.upstreamFailed(unavailable)
		case scenario.Silent:
			d.loseUpstream(true)
			d.searchBeside()
		default:
			if retryAfter := m.world.rateLimit(d.blob); retryAfter > 0 {
				d.p.breaker.Pause(m.world.clock.Time(), registry, anonymous, retryAfter)
				d.upstreamFailed(limited)
			} else {
				d.read(nil)
			}
		}
	})
}

// searchBeside looks for a peer while upstream does not respond.
func (d *download) searchBeside() {
	if d.searches >= pacing.MaxSearches {
		return
	}
	d.after(pacing.SearchAfter+d.m.lookupTime(), func() {
		d.found = d.m.find(d.p, d.blob)
		if len(d.found) > 0 {
			d.searches++
			d.findSource()
		}
	})
}

func (d *download) loseUpstream(timesOut bool) {
	wait := d.m.world.requestTime()
	if timesOut {
		wait = upstreamTimeout
	}
	d.after(wait, func() {
		if d.m.world.upstreamFor(d.p.node) == scenario.Up { // the client resumes
			d.disconnect()
			d.lead()
		} else {
			d.upstreamFailed(unavailable)
		}
	})
}

// upstreamFailed lets a download that inherited the lease go back into the chain.
func (d *download) upstreamFailed(o outcome) {
	d.disconnect()
	if d.passThrough || !d.fed {
		d.lastResort(o)
		return
	}
	d.unable = o
	d.sequence = wave.Ticket{}
	d.findSource()
}

// lastResort searches the entire mesh before upstream's failure may fail the download.
func (d *download) lastResort(o outcome) {
	if d.searches >= pacing.MaxSearches {
		d.fail(o)
		return
	}
	d.searches++
	d.after(d.m.lookupTime(), func() {
		d.found = d.m.find(d.p, d.blob)
		if len(d.found) > 0 {
			d.findSource()
		} else {
			d.fail(o)
		}
	})
}
