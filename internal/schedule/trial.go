package schedule

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	// measureFor is the time over which a throughput is measured.
	measureFor = 200 * time.Millisecond
	// worthSpeedup is the least remaining time for which sources are added.
	worthSpeedup = 1500 * time.Millisecond
	// minGain is the factor by which added sources must raise the peer's throughput to stay.
	minGain = 1.2
	// Failed trials are repeated when the throughput has been slowdownFactor times lower for slowdownFor.
	slowdownFactor = 3
	slowdownFor    = time.Second
	// fastMesh is more than a gigabit link gives. Upstream is not added to holders that send this many bytes a second:
	// the limit is then likely this peer's CPU or disk, whose speed varies by more than minGain.
	fastMesh = 128 << 20
	// minParallel is the smallest blob that is read from upstream through several connections.
	minParallel = 16 << 20
	// upstreamTrialPart is the fraction of a blob that upstream sends to show whether it is faster than the mesh.
	upstreamTrialPart = 32
)

// speedup is a way to add sources. They are tried in this order.
type speedup uint8

const (
	// moreHolders adds the complete holders that have no children.
	moreHolders speedup = iota
	// addUpstream adds upstream to complete holders. The coordinator allows that to one peer of a rollout.
	addUpstream
	// moreConnections doubles the connections to upstream.
	moreConnections
	speedups
)

// permission is the state of the request to use upstream beside the mesh.
type permission uint8

const (
	notRequested permission = iota
	requested
	granted
)

// trials finds the sources that raise the throughput, by adding some and measuring.
// A link that is already full cannot be told from a slow source in any other way.
type trials struct {
	// The measurement that is under way began at this time, with these counts of bytes.
	since               time.Time
	ownBytes, peerBytes int64
	// rate and peerRate are the last throughputs of the download and of the entire peer, in bytes a second.
	rate, peerRate float64
	rateSince      time.Time
	// failedAt is the peer's highest throughput at a failed trial, and keptUpAt is when it was last near that.
	failedAt float64
	keptUpAt time.Time
	// meshRate is the peer's throughput before upstream was added to holders, or 0. gainAt is when it was last clearly higher.
	meshRate                float64
	upstreamAddedAt, gainAt time.Time

	running   *trial
	exhausted [speedups]bool
	// spare are the holders that the coordinator offers, and tried are those that have been added.
	spare, tried     []string
	upstreamUse      permission
	noUpstreamRanges bool
}

type trial struct {
	speedup  speedup
	added    []*source
	baseline float64
	// baselineSince is when the measurement of baseline began.
	baselineSince time.Time
	// flowing is set once an added source has delivered, which begins the measurement.
	flowing bool
	// rate is the peer's throughput with the added sources. It is 0 until that has been measured.
	rate float64
	// repeating is set while the baseline is measured a second time.
	repeating bool
}

func (d *Download) onTrial(s *source) bool {
	return d.trials.running != nil && slices.Contains(d.trials.running.added, s)
}

// noteOffers takes the further sources from a coordinator's advice. A holder that is no longer spare has a child of its own.
func (d *Download) noteOffers(advice wave.Advice) {
	t := &d.trials
	t.spare = slices.DeleteFunc(advice.Spare[:], func(name string) bool { return name == "" })
	for _, s := range d.others {
		if s.role == extra && s.isPeer() && !slices.Contains(t.spare, s.name) {
			s.retired = true
		}
	}
	if advice.UseUpstream {
		t.upstreamUse = granted
	}
}

func (d *Download) noteFirstByte(s *source) {
	t := &d.trials
	trialBegins := d.onTrial(s) && !t.running.flowing
	if trialBegins {
		t.running.flowing = true
	}
	if trialBegins || t.since.IsZero() {
		d.beginMeasurement()
	}
}

func (d *Download) beginMeasurement() {
	d.trials.since = d.now
	d.trials.ownBytes = d.received
	d.trials.peerBytes = d.peer.received
}

func (d *Download) runTrials() {
	t := &d.trials
	if t.since.IsZero() {
		return
	}
	if t.running != nil {
		d.judgeTrial()
	} else if d.now.Sub(t.since) >= measureFor {
		d.measure()
		d.retryAfterSlowdown()
		d.retireUselessUpstream()
	}
	if t.running != nil || d.cfg.InOrder || d.cfg.Background {
		return
	}
	for s := range speedups {
		if !d.applies(s) {
			continue
		}
		d.due(t.since.Add(measureFor))
		if d.promising(s) && d.beginTrial(s) {
			return
		}
	}
}

func (d *Download) measure() {
	t := &d.trials
	seconds := max(d.now.Sub(t.since), time.Millisecond).Seconds()
	t.rate = float64(d.received-t.ownBytes) / seconds
	t.peerRate = float64(d.peer.received-t.peerBytes) / seconds
	t.rateSince = t.since
	d.beginMeasurement()
}

// applies reports whether a speedup may become worth a trial.
func (d *Download) applies(s speedup) bool {
	t := &d.trials
	if t.exhausted[s] || d.cfg.InOrder || d.cfg.Background {
		return false
	}
	switch s {
	case moreHolders:
		return len(d.untriedHolders()) > 0
	case addUpstream:
		return d.primary.response.Complete && !d.peer.MeteredUpstream && !t.noUpstreamRanges && d.tree.unable == nil
	default:
		return d.upstreamConnections() > 0 && d.peer.UpstreamConnections > 1 && !t.noUpstreamRanges && d.cfg.Size >= minParallel
	}
}

func (d *Download) promising(s speedup) bool {
	t := &d.trials
	// A trial that failed because other connections ended is repeated once the baseline is free of them.
	unsettled := d.peer.endedAt.After(t.rateSince) || d.count(func(s *source) bool { return s.retired }) > 0
	if s == moreConnections && t.failedAt > 0 && unsettled {
		return false
	}
	if s == addUpstream && t.peerRate >= fastMesh {
		return false
	}
	return t.rate > 0 && d.missing() > bytesIn(t.rate, worthSpeedup) &&
		d.peer.onTrial == nil && !d.peer.limited(d.now, d.limitKey(s), t.peerRate)
}

func (d *Download) untriedHolders() []string {
	return slices.DeleteFunc(slices.Clone(d.trials.spare), func(name string) bool { return slices.Contains(d.trials.tried, name) })
}

func (d *Download) upstreamConnections() int {
	return d.count(func(s *source) bool { return !s.isPeer() && s.takesPieces() })
}

func (d *Download) limitKey(s speedup) limitKey { return limitKey{s, d.cfg.Registry} }

// beginTrial adds the sources of a speedup, and reports whether there were any.
func (d *Download) beginTrial(s speedup) bool {
	t := &d.trials
	var names []string
	switch {
	case s == moreHolders:
		names = d.untriedHolders()
		t.tried = append(t.tried, names...)
	case s == moreConnections:
		more := min(d.upstreamConnections(), d.peer.spareConnections(d.cfg.Registry))
		names = slices.Repeat([]string{Upstream}, max(more, 0))
	case t.upstreamUse == granted:
		names = []string{Upstream}
		t.exhausted[addUpstream] = true
	case t.upstreamUse == notRequested:
		t.upstreamUse = requested
		d.tree.reportAt = d.now
	}
	if len(names) == 0 {
		return false
	}
	t.running = &trial{speedup: s, baseline: t.peerRate, baselineSince: t.rateSince}
	d.peer.onTrial = d
	expected := t.rate / float64(d.count((*source).takesPieces))
	for _, name := range names {
		added := d.add(name, extra)
		added.rate = expected
		t.running.added = append(t.running.added, added)
	}
	return true
}

func (d *Download) endTrial() {
	if d.peer.onTrial == d {
		d.peer.onTrial = nil
	}
	d.trials.running = nil
}

func (d *Download) missing() int64 { return d.cfg.Span.Len() - d.have.Len() }

func bytesIn(rate float64, d time.Duration) int64 { return int64(rate * d.Seconds()) }
