package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
)

// want is a blob, and why a peer needs it.
type want struct {
	*blob
	// replica is the image that lists it.
	replica              *replica
	background, displace bool
}

// download gets one blob to one peer, doing as its coordinator advises.
type download struct {
	m *mesh
	p *peer
	want
	buffer flow.Buffer
	// passThrough is set if the blob does not fit, and is only streamed through.
	passThrough bool
	waiters     []func(outcome)

	sequence wave.Ticket
	rooted   bool
	avoid    []string
	// unable is how upstream failed this download, which then continues as another peer's child.
	unable   outcome
	fed      bool // whether a peer has sent it any bytes
	found    []*peer
	searches int
	// progress is its offset, which last grew at progressAt.
	progress   int64
	progressAt time.Duration

	source
	// turn changes with the source, which cancels what was waiting on the last one.
	turn int
	// parent is the peer that it last read from, or nil for upstream.
	parent *peer
	// children read from it, and asking wait to be accepted.
	children, asking []*download
}

// source is one attempt to read.
type source struct {
	from     int64
	shown    wave.Ticket // the sequence number that the parent was sent
	follows  *download
	transfer *transfer
}

func (p *peer) incoming(b *blob) *download {
	return first(p.downloads, func(d *download) bool { return d.blob == b && !d.passThrough })
}

// fetch gets a blob from the peer's store, from its download under way, or by a new one.
func (m *mesh) fetch(p *peer, w want, done func(outcome)) {
	if p.blobs[w.blob] {
		if w.background {
			done(succeeded)
		} else {
			m.world.readDisk(p.node, w.blob, func() { done(succeeded) })
		}
		return
	}
	if d := p.incoming(w.blob); d != nil {
		d.waiters = append(d.waiters, func(o outcome) {
			if o == succeeded {
				done(o)
			} else {
				m.fetch(p, w, done)
			}
		})
		if !w.background {
			d.raisePriority()
		}
		return
	}
	fits := m.makeRoom(p, w)
	switch {
	case fits:
		p.used += w.size
	case w.background:
		done(noRoom)
		return
	case !w.manifest:
		m.streamed++
	}
	d := &download{
		m: m, p: p, want: w, buffer: flow.Buffer{Size: w.size}, passThrough: !fits,
		waiters: []func(outcome){done}, progressAt: m.world.now(),
	}
	p.downloads = append(p.downloads, d)
	d.findSource()
}

// after does something later, unless the download has changed its source or ended by then.
func (d *download) after(delay time.Duration, do func()) {
	turn := d.turn
	d.m.world.clock.After(delay, func() {
		if d.turn == turn {
			do()
		}
	})
}

func (d *download) offset() int64 { return d.m.world.network.Offset(&d.buffer) }

// stalledFor is how long it has gone without a byte.
func (d *download) stalledFor() time.Duration {
	if offset := d.offset(); offset > d.progress {
		d.progress = offset
		d.progressAt = d.m.world.now()
		d.searches = 0
		d.fed = d.fed || d.parent != nil
	}
	return d.m.world.now() - d.progressAt
}

func (d *download) findSource() {
	d.disconnect()
	switch {
	case d.stalledFor() > pacing.GiveUpAfter:
		d.fail(unavailable)
	case len(d.found) > 0:
		next := d.found[0]
		d.found = d.found[1:]
		d.place(d.sequence, false)
		d.follow(next)
	default:
		d.report(wave.Seeking, d.followAdvice)
	}
}

func (d *download) followAdvice(advice wave.Advice) {
	d.place(advice.Ticket, !advice.Wait && advice.Parent == "" && d.unable == unfinished)
	switch {
	case advice.Wait:
		d.after(min(advice.Next, d.m.world.scenario.Peer.Timeout), d.findSource)
	case advice.Parent != "":
		d.follow(d.m.named(advice.Parent))
	case d.unable != unfinished:
		d.lastResort(d.unable)
	default:
		d.lead()
	}
}

// report calls then with the advice, unless the source has changed meanwhile.
func (d *download) report(state wave.State, then func(wave.Advice)) {
	m, p := d.m, d.p
	turn := d.turn
	r := wave.Report{
		Peer: p.name, Zone: p.zone.name, State: state, Ticket: d.sequence, Offset: d.offset(), Size: d.size,
		Passing: d.passThrough, Unable: d.unable != unfinished, Avoid: slices.Clone(d.avoid),
	}
	if d.parent != nil {
		r.Parent = d.parent.name
	}
	for _, s := range m.suspectsOf(p) {
		if s.peer != d.parent && (m.world.now()-s.since > m.world.scenario.Peer.Timeout/2 || d.replica.heldBy(s.peer)) {
			r.Avoid = append(r.Avoid, s.name)
		}
	}
	if state == wave.Seeking {
		for _, name := range rank.First(p.name, m.holdersSeenBy(p, d.replica.record), pacing.MaxHints) {
			if name != p.name && !slices.Contains(r.Avoid, name) {
				r.Hints = append(r.Hints, wave.Holder{Peer: name, Zone: m.world.byName[name].zone.name})
			}
		}
	}
	m.consult(p, m.coordinators(p, d.blob), d.blob, r, func(advice wave.Advice) {
		if d.turn == turn {
			then(advice)
		}
	})
}

// reportRegularly follows the advice to move, and leaves a parent that has been starved for long.
func (d *download) reportRegularly(state wave.State, delay time.Duration) {
	began := d.m.world.now()
	var tick func()
	tick = func() {
		if starved := min(d.stalledFor(), d.m.world.now()-began); starved > pacing.StarvedFor && d.parent != nil {
			d.exclude()
			return
		}
		if d.passThrough {
			d.after(pacing.AskAfter, tick)
			return
		}
		d.report(state, func(advice wave.Advice) {
			d.after(max(advice.Next, pacing.FirstReportAfter), tick)
			switch {
			case d.offset() == d.size:
			case advice.Lease && d.parent != nil:
				d.findSource()
			case advice.Parent != "":
				d.place(advice.Ticket, false)
				if next := d.m.named(advice.Parent); next != d.parent {
					d.disconnect()
					d.follow(next)
				}
			}
		})
	}
	d.after(delay, tick)
}

// place records the download's position, and applies the tree's rule to its children.
func (d *download) place(sequence wave.Ticket, rooted bool) {
	d.sequence = sequence
	d.rooted = rooted
	for _, child := range slices.Clone(d.children) {
		if !d.mayServe(child) {
			child.cutOff()
		}
	}
	for _, child := range slices.Clone(d.asking) {
		if child.follows == d && child.transfer == nil && d.mayServe(child) {
			d.addChild(child)
		}
	}
}

func (d *download) mayServe(child *download) bool {
	return wave.MayServe(d.sequence, d.rooted, child.shown)
}

func (d *download) complete() {
	d.disconnect()
	if !d.passThrough {
		d.place(d.sequence, true)
		for _, child := range d.children {
			child.follows = nil
		}
		d.m.store(d.p, d.blob)
		d.report(wave.Complete, func(wave.Advice) {})
	}
	d.end(succeeded)
}

func (d *download) fail(o outcome) {
	d.disconnect()
	if d.passThrough {
		d.end(o)
		return
	}
	// The coordinator hears first, so that the children are not sent back here.
	d.report(wave.Abandoned, func(wave.Advice) {
		for _, child := range slices.Concat(d.children, d.asking) {
			child.cutOff()
		}
		d.p.used -= d.size
		d.end(o)
	})
}

func (d *download) end(o outcome) {
	d.p.downloads = remove(d.p.downloads, d)
	for _, waiter := range d.waiters {
		waiter(o)
	}
}

// discard ends the download of a peer that has died.
func (d *download) discard() {
	d.disconnect()
	for _, child := range slices.Clone(d.asking) {
		child.loseParent(!refuses(d.p.node, child.p.node))
	}
	d.p.downloads = nil
	if !d.passThrough {
		d.p.used -= d.size
	}
}
