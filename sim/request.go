package sim

import (
	"errors"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

const (
	// A request crosses the network connectTrips times before bytes flow: TCP, TLS and the request. On an open connection it takes requestTrips.
	connectTrips = 6
	requestTrips = 2
	// retransmitAfter is how often TCP tries a peer that does not respond.
	retransmitAfter = time.Second
	// maxUploads is how many transfers a peer serves at a time.
	maxUploads = 256
)

var errUnavailable = errors.New("the source has failed")

// request carries out one schedule.Open: the connection, the source's response, and the transfer.
type request struct {
	schedule.Open
	d *download
	// remaining is the part of the range that has yet to arrive, as far as the schedule knows.
	remaining schedule.Range
	// transfer is nil while no bytes flow.
	transfer *transfer
	// parent is the unfinished download that it reads from, or waits to be accepted by.
	parent *download
	// inWindowAt is when it was last seen within the window of a parent that relays.
	inWindowAt time.Duration
	closed     bool
}

func (d *download) open(open schedule.Open) {
	w := d.m.world
	r := &request{Open: open, d: d, remaining: open.Range}
	d.requests = append(d.requests, r)
	connected := slices.Contains(d.idle, open.Source)
	switch {
	case open.Source == schedule.Upstream && connected:
		r.after(requestTrips*w.scenario.Upstream.Latency, r.askUpstream)
	case open.Source == schedule.Upstream:
		r.after(w.requestTime(), r.askUpstream)
	case connected:
		r.after(requestTrips*r.latency(), r.askPeer)
	default:
		r.after(connectTrips*r.latency()+2*w.scenario.Model.Handshake, r.askPeer)
	}
}

// after does something later, unless the request has been closed by then.
func (r *request) after(delay time.Duration, do func()) {
	r.d.m.world.clock.After(delay, func() {
		if !r.closed {
			do()
		}
	})
}

func (r *request) latency() time.Duration {
	return r.d.m.world.latency(r.d.p.node, r.d.m.named(r.Source).node)
}

func (r *request) askPeer() {
	r.disconnect()
	p, source := r.d.p, r.d.m.named(r.Source)
	switch theirs := source.incoming(r.d.blob); {
	case refuses(source.node, p.node):
		r.end(errUnavailable)
	case !p.reaches(source.node):
		r.after(retransmitAfter, r.askPeer)
	case source.uploads >= maxUploads:
		r.end(schedule.ErrBusy)
	case source.blobs[r.d.blob]:
		r.accepted(schedule.Response{Complete: true, Ranges: true}, nil)
	case theirs == nil || !theirs.keeps(r.remaining.Start):
		r.end(errUnavailable)
	default:
		r.follow(theirs)
	}
}

func (r *request) follow(parent *download) {
	r.parent = parent
	r.inWindowAt = r.d.m.world.now()
	parent.children = append(parent.children, r)
	if !parent.mayServe(r) {
		// The request may have overtaken the advice that made the other its parent.
		r.after(r.d.m.world.scenario.Peer.Timeout, func() {
			if r.parent != nil && r.transfer == nil {
				r.end(errUnavailable)
			}
		})
		return
	}
	r.accepted(schedule.Response{Complete: parent.verified, Ranges: true}, &parent.buffer)
	if !r.Background {
		parent.hurry()
	}
	if r.Bounded {
		parent.wake()
	}
}

func (r *request) askUpstream() {
	w := r.d.m.world
	switch w.upstreamFor(r.d.p.node) {
	case scenario.Down:
		r.end(errUnavailable)
	case scenario.Silent:
		r.broken(true)
	default:
		if retryAfter := w.rateLimit(r.d.blob); retryAfter > 0 {
			r.d.p.breaker.Pause(w.clock.Time(), registry, anonymous, retryAfter)
			r.end(schedule.ErrRateLimited)
		} else {
			r.accepted(schedule.Response{}, nil)
		}
	}
}

func (r *request) accepted(response schedule.Response, from *flow.Buffer) {
	r.d.schedule.Opened(r.d.now(), r.ID, response)
	r.read(from)
	r.d.wake()
}

// read starts the transfer. from is the parent's buffer if the parent is still downloading, and otherwise nil.
func (r *request) read(from *flow.Buffer) {
	d, m, p := r.d, r.d.m, r.d.p
	t := &transfer{
		Flow: flow.Flow{From: from, Into: &d.buffer, Range: r.remaining, Started: d.wake, Done: func() { r.end(nil) }},
		to:   p.node, broken: r.broken,
	}
	ends := []*peer{p}
	background := d.background
	yields := background && !m.onLastReplica(d.replica)
	if r.Source != schedule.Upstream {
		source := m.named(r.Source)
		t.from = source.node
		ends = append(ends, source)
		if background {
			t.Links = append(t.Links, source.capUp)
		}
		if yields {
			t.Links = append(t.Links, source.yieldUp)
		}
	}
	if background {
		t.Links = append(t.Links, p.capDown)
	}
	if yields {
		t.Links = append(t.Links, p.yieldDown)
	}
	note := func(change int) {
		for _, source := range ends[1:] {
			source.uploads += change
		}
		for _, end := range ends {
			end.reading[d.blob] += change
			if end.reading[d.blob] == 0 {
				delete(end.reading, d.blob)
			}
			if !yields {
				m.noteForeground(end, change)
			}
		}
	}
	note(+1)
	r.transfer = t
	t.closed = func() { note(-1) }
	m.world.begin(t)
}

// reached is the first byte of the range that has not arrived.
func (r *request) reached() int64 {
	if r.transfer == nil {
		return r.remaining.Start
	}
	return r.d.m.world.network.Reached(&r.transfer.Flow)
}

// noteProgress tells the schedule what has arrived, and learns where the transfer is to stop.
func (r *request) noteProgress() {
	r.remaining.Start = r.reached()
	r.remaining.End = r.d.schedule.Received(r.d.now(), r.ID, r.remaining.Start)
	if r.transfer != nil {
		r.d.m.world.network.SetEnd(&r.transfer.Flow, r.remaining.End)
	}
}

// broken handles the loss of the source. timesOut means that the connection hangs instead of being reset.
func (r *request) broken(timesOut bool) {
	w := r.d.m.world
	r.disconnect()
	switch {
	case r.Source != schedule.Upstream && timesOut:
		r.after(retransmitAfter, r.askPeer)
	case r.Source != schedule.Upstream:
		r.reset()
	case timesOut:
		r.after(upstreamTimeout, r.resumeUpstream)
	default:
		r.after(w.requestTime(), r.resumeUpstream)
	}
}

// resumeUpstream is the registry client's own retry.
func (r *request) resumeUpstream() {
	w := r.d.m.world
	if r.Extra || w.upstreamFor(r.d.p.node) != scenario.Up {
		r.end(errUnavailable)
		return
	}
	r.after(w.requestTime(), r.askUpstream)
}

// reset ends the request from the parent's side.
func (r *request) reset() {
	r.disconnect()
	r.after(r.latency(), func() { r.end(errUnavailable) })
}

func (r *request) end(err error) {
	d := r.d
	r.close()
	if err == nil && !slices.Contains(d.idle, r.Source) {
		d.idle = append(d.idle, r.Source)
	}
	d.schedule.Ended(d.now(), r.ID, err)
	d.wake()
}

func (r *request) close() {
	r.disconnect()
	r.closed = true
	r.d.requests = remove(r.d.requests, r)
}

func (r *request) disconnect() {
	if r.transfer != nil {
		r.d.m.world.close(r.transfer)
		r.noteProgress()
		r.transfer = nil
	}
	if r.parent != nil {
		r.parent.children = remove(r.parent.children, r)
		r.parent = nil
	}
}
