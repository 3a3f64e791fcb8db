package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/clock"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
)

// lingerFor is how long a relay still serves its window after it has finished.
const lingerFor = time.Second

// want is a blob, and why a peer needs it.
type want struct {
	*blob
	// replica is the image that lists it.
	replica                         *replica
	background, displace, peersOnly bool
}

// storage is what a download does with its bytes.
type storage uint8

const (
	onDisk storage = iota
	// relayed keeps a window of them in memory, because the blob does not fit.
	relayed
	// passedThrough serves one reader, which came too late for the relay's window.
	passedThrough
)

// download gets one blob to one peer.
type download struct {
	m *mesh
	p *peer
	want
	storage storage
	buffer  flow.Buffer
	waiters []func(outcome)

	schedule *schedule.Download
	stepDue  clock.Alarm
	requests []*request
	// idle names the sources to which it has an open connection.
	idle []string
	// stopped is set once the schedule is closed, and verified if all bytes had then arrived.
	stopped, verified bool

	ticket     wave.Ticket
	holdsLease bool
	// children read from it, or wait to be accepted.
	children []*request
}

func (p *peer) incoming(b *blob) *download {
	return first(p.downloads, func(d *download) bool { return d.blob == b && d.storage != passedThrough })
}

// fetch gets a blob from the peer's store, from its download under way, or by a new one.
func (m *mesh) fetch(p *peer, w want, done func(outcome)) {
	d := p.incoming(w.blob)
	switch {
	case p.blobs[w.blob] && w.background:
		done(succeeded)
	case p.blobs[w.blob]:
		m.world.readDisk(p.node, w.blob, func() { done(succeeded) })
	case d == nil && m.makeRoom(p, w):
		p.used += w.size
		m.beginDownload(p, w, onDisk, done)
	case w.background && (d == nil || d.storage == relayed):
		done(noRoom)
	case d == nil:
		m.beginDownload(p, w, relayed, done)
	case d.oldest() > 0:
		m.beginDownload(p, w, passedThrough, done)
	case d.verified:
		done(succeeded)
	default:
		d.waiters = append(d.waiters, func(o outcome) {
			if o == succeeded {
				done(o)
			} else {
				m.fetch(p, w, done)
			}
		})
		if !w.background {
			d.hurry()
		}
	}
}

func (m *mesh) beginDownload(p *peer, w want, s storage, done func(outcome)) {
	if s != onDisk && !w.manifest {
		m.streamed++
	}
	d := &download{m: m, p: p, want: w, storage: s, buffer: flow.Buffer{Size: w.size}, waiters: []func(outcome){done}}
	d.schedule = p.scheduler.NewDownload(m.world.clock.Time(), schedule.Config{
		Registry: registry, Size: w.size, Span: schedule.Range{End: w.size},
		Background: w.background, PeersOnly: w.peersOnly, PassThrough: s == passedThrough, InOrder: s != onDisk || w.manifest,
	})
	p.downloads = append(p.downloads, d)
	d.wake()
}

func (d *download) offset() int64 { return d.m.world.network.Offset(&d.buffer) }

// hurry takes the cap off a background download that a runtime now waits for.
func (d *download) hurry() {
	if !d.background || d.stopped {
		return
	}
	d.background = false
	d.schedule.Hurry()
	for _, r := range d.requests {
		if r.Source == schedule.Upstream && r.transfer != nil {
			r.disconnect()
			r.read(nil)
		}
	}
	d.wake()
}

func (d *download) complete() {
	d.stop()
	d.verified = true
	switch d.storage {
	case passedThrough:
		d.forget()
	case onDisk:
		d.m.store(d.p, d.blob)
		d.forget()
	case relayed:
		d.m.world.after(d.p.node, lingerFor, func() {
			d.forget()
			d.report(d.schedule.Report(wave.Abandoned), func(wave.Advice, error) {})
		})
	}
	if d.storage != passedThrough {
		d.place(d.ticket, true)
		if d.schedule.ReportsCompletion() {
			d.report(d.schedule.Report(wave.Complete), func(wave.Advice, error) {})
		}
	}
	d.tellWaiters(succeeded)
}

func (d *download) fail(o outcome) {
	d.stop()
	if d.storage == passedThrough {
		d.discard()
		d.tellWaiters(o)
		return
	}
	// The coordinator hears first, so that the children are not sent back here.
	d.report(d.schedule.Report(wave.Abandoned), func(wave.Advice, error) {
		for _, child := range slices.Clone(d.children) {
			child.reset()
		}
		d.discard()
		d.tellWaiters(o)
	})
}

func (d *download) tellWaiters(o outcome) {
	for _, waiter := range d.waiters {
		waiter(o)
	}
}

// discard drops what has arrived.
func (d *download) discard() {
	d.stop()
	d.forget()
	if d.storage == onDisk {
		d.p.used -= d.size
	}
}

func (d *download) forget() { d.p.downloads = remove(d.p.downloads, d) }
