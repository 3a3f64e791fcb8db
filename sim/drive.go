package sim

import (
	"errors"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// upstreamConnections is the default of a peer's --upstream-connections.
const upstreamConnections = 8

func (d *download) now() time.Time { return d.m.world.clock.Time() }

func (d *download) wake() { d.stepAfter(0) }

func (d *download) stepAfter(delay time.Duration) {
	d.stepDue.By(&d.m.world.clock, d.m.world.now()+delay, d.step)
}

// step tells the schedule what has arrived, and carries out its actions.
func (d *download) step() {
	if d.stopped {
		return
	}
	// The schedule judges a source by the throughput of the entire peer.
	for _, each := range d.p.downloads {
		each.noteProgress()
	}
	if d.schedule.Done() {
		d.complete()
		return
	}
	d.dropLaggingChildren()
	d.schedule.SetWaiting(d.waitingChildren())
	actions, next := d.schedule.Step(d.now())
	for _, action := range actions {
		d.perform(action)
	}
	d.noteProgress() // the step may have moved the ends of transfers
	if !next.IsZero() {
		d.stepAfter(next.Sub(d.now()))
	}
}

func (d *download) noteProgress() {
	for _, r := range d.requests {
		r.noteProgress()
	}
}

// perform starts an action. Only transfers need to be cancelled, since the schedule ignores the results of the others.
func (d *download) perform(action schedule.Action) {
	switch a := action.(type) {
	case schedule.Open:
		d.open(a)
	case schedule.Cancel:
		if r := first(d.requests, func(r *request) bool { return r.ID == a.ID }); r != nil {
			r.close()
		}
	case schedule.Report:
		d.report(a.Report, func(advice wave.Advice, err error) {
			d.noteProgress()
			d.schedule.Advised(d.now(), a.ID, advice, err)
			d.wake()
		})
	case schedule.Ask:
		d.ask(a)
	case schedule.Search:
		d.search(func(holders []*peer) {
			var names []string
			for _, holder := range holders {
				names = append(names, holder.name)
			}
			d.schedule.Found(d.now(), a.ID, names)
			d.wake()
		})
	case schedule.Place:
		d.place(a.Ticket, a.HoldsLease)
	case schedule.Fail:
		if errors.Is(a.Err, schedule.ErrRateLimited) {
			d.fail(limited)
		} else {
			d.fail(unavailable)
		}
	}
}

// search asks the DHT and, as a peer does, the record's holders and many others. So it finds a holder even if the DHT does not answer.
func (d *download) search(then func(holders []*peer)) {
	d.m.findInDHT(d.p, d.blob, d.m.world.scenario.Peer.Timeout, func(holders []*peer) {
		if len(holders) == 0 {
			holders = d.m.someHolders(d.p, d.blob)
		}
		then(holders)
	})
}

func (d *download) stop() {
	d.stopped = true
	for len(d.requests) > 0 {
		d.requests[0].close()
	}
	d.schedule.Close()
}

// report adds what the peer knows of the mesh to a schedule's report, and sends it to the coordinator.
func (d *download) report(r wave.Report, then func(wave.Advice, error)) {
	m, p := d.m, d.p
	r.Peer = p.name
	r.Zone = p.zone.name
	r.Oldest = d.oldest()
	for _, s := range m.suspectsOf(p) {
		if s.name != r.Parent && (m.world.now()-s.since > m.world.scenario.Peer.Timeout/2 || d.replica.heldBy(s.peer)) {
			r.Avoid = append(r.Avoid, s.name)
		}
	}
	if r.State == wave.Seeking {
		for _, name := range rank.First(p.name, m.holdersSeenBy(p, d.replica.record), pacing.MaxHints) {
			if name != p.name && !slices.Contains(r.Avoid, name) {
				r.Hints = append(r.Hints, wave.Holder{Peer: name, Zone: m.world.byName[name].zone.name})
			}
		}
	}
	m.consult(p, m.firstFor(p, d.digest, maxCoordinators), 0, d.blob, r, then)
}

func (d *download) ask(a schedule.Ask) {
	parent := d.m.named(a.Peer)
	answered := func(progress schedule.Progress, err error) {
		d.noteProgress()
		d.schedule.Answered(d.now(), a.ID, progress, err)
		d.wake()
	}
	timeout := d.m.world.scenario.Peer.Timeout
	call(d.m, d.p, parent, method{timeout, timeout},
		func(reply func(schedule.Progress)) { reply(parent.progress(d.blob)) },
		func(progress schedule.Progress) { answered(progress, nil) },
		func(busy bool) {
			if busy {
				answered(schedule.Progress{}, schedule.ErrBusy)
			} else {
				answered(schedule.Progress{}, errUnavailable)
			}
		})
}

func (p *peer) progress(b *blob) schedule.Progress {
	d := p.incoming(b)
	switch {
	case d != nil:
		return schedule.Progress{Found: true, Complete: d.verified && d.oldest() == 0, Available: d.offset(), Waiting: d.schedule.Waiting()}
	case p.blobs[b]:
		return schedule.Progress{Found: true, Complete: true, Available: b.size}
	default:
		return schedule.Progress{}
	}
}
