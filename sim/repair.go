package sim

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

const (
	// A burst of changes is gathered into one review, which takes longer in a larger mesh.
	reviewGap     = 20 * time.Millisecond
	reviewPerPeer = 20 * time.Microsecond
	offerTimeout  = 5 * time.Second

	firstRetry = 500 * time.Millisecond
	lastRetry  = 2 * time.Minute
)

// replicaState is the replica state of an image as one partition sees it.
// All its holders there would compute the same plan, so the simulator computes it once.
type replicaState struct {
	plan     placement.Plan
	needy    bool
	needyAt  time.Duration
	refusals []refusal
}

type refusal struct {
	by       *peer
	until    time.Duration
	outright bool
}

// job is a replica to complete in the background.
type job struct {
	replica           *replica
	offered, displace bool
	// replicaCount is how many replicas the image had when the job was added. Jobs with the fewest run first.
	replicaCount int
	bytes        int64
	begun        bool
}

func (m *mesh) reviewSoon(r *record) {
	m.reviewWithin(r, max(reviewGap, time.Duration(len(m.world.nodes))*reviewPerPeer))
}

func (m *mesh) reviewWithin(r *record, delay time.Duration) {
	r.review.By(&m.world.clock, m.world.now()+delay, func() {
		var sides []int
		for _, theirs := range r.replicas {
			if seen := theirs.peer.seen; seen.live && !slices.Contains(sides, seen.side) {
				sides = append(sides, seen.side)
			}
		}
		for _, side := range sides {
			m.act(r, side, m.assess(r, side))
		}
	})
}

// assess applies the placement rules, and schedules a review for when the passing of time will change their result.
func (m *mesh) assess(r *record, side int) *replicaState {
	s := r.states[side]
	if s == nil {
		s = &replicaState{}
		r.states[side] = s
	}
	s.refusals = slices.DeleteFunc(s.refusals, func(r refusal) bool { return m.world.now() > r.until })
	now := m.world.clock.Time()
	changed := now.Add(max(m.changedAt, r.replicasChangedAt) - m.world.now())
	repairDelay := m.world.scenario.Peer.RepairDelay
	settlesIn := placement.SettlesAt(changed, repairDelay).Sub(now)
	situation := m.situation(r, side, s.refusals)
	situation.Settled = settlesIn <= 0
	s.plan = placement.Repair(situation)

	if s.plan.Unbalanced && settlesIn > 0 {
		m.reviewWithin(r, settlesIn)
	}
	for _, v := range situation.Vanished {
		if v.For < repairDelay {
			m.reviewWithin(r, repairDelay-v.For)
		}
	}
	keep := make(map[string]bool, len(s.plan.Keep))
	for _, name := range s.plan.Keep {
		keep[name] = true
	}
	for _, theirs := range r.replicas {
		if p := theirs.peer; p.seen.live && p.seen.side == side {
			theirs.kept = keep[p.name]
			if class := m.worth(theirs).Class(); class != theirs.class {
				theirs.class = class
				m.spaceChanged(p)
			}
		}
	}
	return s
}

func (m *mesh) situation(r *record, side int, refusals []refusal) placement.Situation {
	s := placement.Situation{
		Repo: r.image.repo, Size: r.size, Wanted: m.wanted(r.image), RepairDelay: m.world.scenario.Peer.RepairDelay, Live: m.candidates[:0],
	}
	describe := func(p *peer) placement.Peer {
		return placement.Peer{Name: p.name, Zone: p.zone.name, Capacity: p.pool.Disk, Room: m.room(p)}
	}
	live := m.viewOf(side).live
	for _, p := range live {
		s.Live = append(s.Live, placement.Candidate{Peer: describe(p)})
	}
	m.candidates = s.Live
	candidate := func(p *peer) *placement.Candidate {
		if at, found := slices.BinarySearchFunc(live, p.index, func(p *peer, index int) int { return cmp.Compare(p.index, index) }); found {
			return &s.Live[at]
		}
		return nil
	}
	for _, theirs := range r.replicas {
		switch c := candidate(theirs.peer); {
		case !theirs.complete:
		case c == nil:
			s.Vanished = append(s.Vanished, placement.Vanished{Peer: describe(theirs.peer), For: m.vanishedFor(theirs.peer, live[0])})
		case theirs.leaving:
			c.Holding = placement.Leaving
		default:
			c.Holding = placement.Holds
		}
	}
	for _, refusal := range refusals {
		if c := candidate(refusal.by); c != nil {
			c.Refused(refusal.outright)
		}
	}
	return s
}

// vanishedFor returns how long ago p died, or a partition separated it from observer.
func (m *mesh) vanishedFor(p, observer *peer) time.Duration {
	if p.seen.live && observer.seen.side != 0 {
		return m.world.now() - max(p.seen.since, observer.seen.since)
	}
	return m.world.now() - p.seen.since
}

// act sends a plan's offers. If the image has no holder, it makes the peers with incomplete replicas complete them.
func (m *mesh) act(r *record, side int, s *replicaState) {
	var sender *peer
	if name := s.plan.Sender(func(string) bool { return true }); name != "" {
		sender = m.named(name)
	} else {
		sender = m.completeFragments(r, side)
	}
	taken := 0
	if sender != nil && sender.running {
		for _, o := range s.plan.Offers {
			if m.offer(sender, r, s, o) {
				taken++
			}
		}
	}
	short := s.plan.Copies > 0 && s.plan.Copies+taken < s.plan.Goal && !s.plan.Waiting
	unplaced := sender != nil && taken < len(s.plan.Offers)
	wasNeedy := s.needy
	s.needy = short || unplaced || len(s.refusals) > 0
	if s.needy {
		if !wasNeedy {
			s.needyAt = m.world.now()
		}
		m.reviewWithin(r, placement.ReviewAfter(m.world.now()-s.needyAt))
	}
}

// completeFragments retries the incomplete replicas of an image that has no complete one.
// It returns a peer on which the image did not fit, if any, so that this peer offers it to others.
func (m *mesh) completeFragments(r *record, side int) (sender *peer) {
	for _, theirs := range slices.Clone(r.replicas) {
		p := theirs.peer
		if !p.running || p.seen.side != side {
			continue
		}
		if theirs.failure == noRoom {
			sender = p
		}
		retryIn := theirs.failedAt + min(firstRetry<<min(max(theirs.failures-1, 0), 16), lastRetry) - m.world.now()
		if theirs.failure != unfinished && retryIn > 0 {
			m.reviewWithin(r, retryIn)
		} else if theirs.inUse == 0 {
			m.addJob(theirs, job{})
		}
	}
	return sender
}

// offer asks a peer to fetch a replica, and reports whether it is fetching one.
func (m *mesh) offer(sender *peer, r *record, s *replicaState, o placement.Offer) bool {
	p := m.named(o.To)
	refuse := func(outright bool) {
		var needyFor time.Duration
		if s.needy {
			needyFor = m.world.now() - s.needyAt
		}
		s.refusals = append(s.refusals, refusal{by: p, until: m.world.now() + placement.RefusalLife(needyFor), outright: outright})
		m.reviewSoon(r)
	}
	if !sender.reaches(p.node) {
		m.world.after(sender.node, offerTimeout, func() { refuse(true) })
		return false
	}
	own := r.on(p)
	if own != nil && own.failure != unfinished && m.world.now() < own.failedAt+placement.RefusalLife(0) {
		refuse(true)
		return false
	}
	if own != nil && own.job != nil {
		return true
	}
	var missing, queued int64
	for _, b := range r.blobs {
		if !p.blobs[b] {
			missing += b.size
		}
	}
	for _, j := range p.jobs {
		queued += j.bytes
	}
	if !m.accepts(p, r, missing+queued, o.Displace) {
		if queued == 0 || !m.accepts(p, r, missing, o.Displace) {
			refuse(o.Displace)
		}
		return false
	}
	j := job{offered: true, displace: o.Displace, replicaCount: s.plan.Copies, bytes: missing}
	if s.plan.Balancing {
		j.replicaCount = math.MaxInt32
	}
	m.addJob(m.replicaOn(p, r.version), j)
	return true
}

func (m *mesh) addJob(r *replica, j job) {
	if p := r.peer; r.job == nil {
		j.replica = r
		r.job = &j
		r.inUse++
		p.jobs = append(p.jobs, &j)
		m.world.after(p.node, reviewGap, func() { m.work(p) })
	}
}

// work starts jobs while the peer has free workers, those of the images with the fewest replicas first.
func (m *mesh) work(p *peer) {
	for p.working < pacing.CopiesAtOnce {
		var next *job
		for _, j := range p.jobs {
			if !j.begun && (next == nil || j.replicaCount < next.replicaCount) {
				next = j
			}
		}
		if next == nil {
			return
		}
		next.begun = true
		p.working++
		m.world.after(p.node, 0, func() { m.complete(next) })
	}
}

func (m *mesh) complete(j *job) {
	r := j.replica
	p := r.peer
	finish := func(o outcome) {
		p.jobs = remove(p.jobs, j)
		r.job = nil
		r.inUse--
		p.working--
		if o == succeeded {
			r.failure = unfinished
			r.failures = 0
			if j.offered {
				m.replicasMade++
			}
		} else {
			r.failure = o
			r.failedAt = m.world.now()
			r.failures++
		}
		m.updateReplica(r)
		m.work(p)
	}
	holders := len(m.holdersSeenBy(p, r.record))
	goal := min(m.wanted(r.image), len(m.viewOf(p.seen.side).live))
	if !j.offered && holders > 0 && (holders >= goal || r.failures > 0) {
		finish(succeeded) // other peers have complete replicas, so this one may stay incomplete
		return
	}
	fetch := func(b *blob, done func(outcome)) {
		m.fetch(p, want{blob: b, replica: r, background: true, displace: j.displace}, done)
	}
	fetch(r.manifest(), func(o outcome) {
		if o == succeeded {
			fetchAll(r.layers(), pacing.BlobsAtOnce, fetch, finish)
		} else {
			finish(o)
		}
	})
}
