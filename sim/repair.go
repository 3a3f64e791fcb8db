package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/planner"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

const (
	// reviewGap gathers a burst of changes into one review.
	reviewGap    = 20 * time.Millisecond
	offerTimeout = 5 * time.Second

	firstRetry = 500 * time.Millisecond
	lastRetry  = 2 * time.Minute
)

// replicaState is the replica state of an image as one partition sees it.
// All its holders there would compute the same plan, so the simulator computes it once.
type replicaState struct {
	tracker planner.Tracker
	image   planner.Image
	plan    placement.Plan
}

// job is a replica to complete in the background.
type job struct {
	replica           *replica
	offered, displace bool
	// Jobs with the lowest priority run first.
	priority int
	bytes    int64
	begun    bool
}

func (m *mesh) reviewSoon(r *record) {
	delay := reviewGap
	for _, s := range r.states {
		if rest := s.tracker.RestUntil(); rest.After(m.world.clock.Time()) {
			delay = max(delay, rest.Sub(m.world.clock.Time()))
		}
	}
	m.reviewWithin(r, delay)
}

// reviewTouched reviews the images that a change of these nodes can make a difference to.
func (m *mesh) reviewTouched(nodes []*node) {
	for _, n := range nodes {
		for _, r := range m.peers[n.index].replicas {
			m.reviewSoon(r.record)
		}
	}
	for _, r := range m.records {
		for side, s := range r.states {
			touches := func(n *node) bool {
				return s.tracker.Touches(m.peerOf(m.peers[n.index]), n.seen.live && n.seen.side == side)
			}
			if slices.ContainsFunc(nodes, touches) {
				m.reviewSoon(r)
			}
		}
	}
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

// assess plans for an image, and updates what its replicas are worth.
func (m *mesh) assess(r *record, side int) *replicaState {
	s := r.states[side]
	if s == nil {
		s = &replicaState{tracker: planner.Tracker{HeldAtStart: true}}
		r.states[side] = s
	}
	s.image = m.describeImage(r, side)
	s.plan = s.tracker.Plan(m.world.clock.Time(), s.image, m.livePeers(side))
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

func (m *mesh) peerOf(p *peer) placement.Peer {
	return placement.Peer{Name: p.name, Zone: p.zone.name, Capacity: p.pool.Disk, Room: m.room(p)}
}

func (m *mesh) livePeers(side int) planner.Live {
	return func(yield func(placement.Peer) bool) {
		for _, p := range m.viewOf(side).live {
			if !yield(m.peerOf(p)) {
				return
			}
		}
	}
}

func (m *mesh) describeImage(r *record, side int) planner.Image {
	image := planner.Image{
		Repo: r.image.repo, Group: planner.GroupOf(r.digest().String(), len(m.recordsIn[r.image.repo])),
		Size: r.size, Wanted: m.wanted(r.image), RepairDelay: m.world.scenario.Peer.RepairDelay,
		Pinned: r.image.Pinned, EvictedAfter: max(r.evictedAt-r.lastUsed, 0),
	}
	var gone []*peer
	// restartedAt is the earliest time at which a live holder started with its replica, or 0 if one got it later.
	restartedAt := m.world.now()
	for _, theirs := range r.replicas {
		p := theirs.peer
		if !theirs.complete {
			continue
		}
		if !p.seen.live || p.seen.side != side {
			gone = append(gone, p)
			continue
		}
		holder := placement.Candidate{Peer: m.peerOf(p), Holding: placement.Holds}
		if theirs.leaving {
			holder.Holding = placement.Leaving
		}
		image.Holders = append(image.Holders, holder)
		restartedAt = min(restartedAt, p.startedAt)
		if theirs.completeAt >= p.startedAt {
			restartedAt = 0
		}
	}
	for _, p := range gone {
		vanished := planner.Vanished{Vanished: placement.Vanished{Peer: m.peerOf(p), For: m.vanishedFor(p, m.viewOf(side).live[0])}}
		vanished.Replaced = m.world.now()-vanished.For < m.lastJoin
		if len(image.Holders) > 0 && !p.seen.live && p.seen.since < restartedAt {
			vanished.Cause = planner.Unmet
			vanished.Replaced = false
			vanished.For = m.world.now() - restartedAt
		}
		image.Vanished = append(image.Vanished, vanished)
	}
	return image
}

// onLastReplica is as of the image's last review, among the peers that r's can reach.
func (m *mesh) onLastReplica(r *replica) bool {
	s := r.states[r.peer.seen.side]
	return s != nil && s.image.OnLastReplica()
}

// vanishedFor returns how long ago p died, or a partition separated it from observer.
func (m *mesh) vanishedFor(p, observer *peer) time.Duration {
	if p.seen.live && observer.seen.side != 0 {
		return m.world.now() - max(p.seen.since, observer.seen.since)
	}
	return m.world.now() - p.seen.since
}

// act sends a plan's offers, and schedules the next review.
// If the image has no holder, it makes the peers with incomplete replicas complete them.
func (m *mesh) act(r *record, side int, s *replicaState) {
	var sender *peer
	if name := s.plan.Sender(func(string) bool { return true }); name != "" {
		sender = m.named(name)
	} else {
		sender = m.completeFragments(r, side)
	}
	now := m.world.clock.Time()
	sends := sender != nil && sender.running
	if sends {
		for _, o := range s.tracker.Send(now, s.plan) {
			m.offer(sender, r, s, o)
		}
	}
	unplaced := sends && len(s.plan.Offers) > 0
	if due := s.tracker.Schedule(now, s.image, s.plan, unplaced); !due.IsZero() {
		m.reviewWithin(r, due.Sub(now))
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

// offer asks a peer to fetch a replica.
func (m *mesh) offer(sender *peer, r *record, s *replicaState, o placement.Offer) {
	replied := func(reply planner.Reply) {
		refused := s.tracker.Replied(m.world.clock.Time(), o, reply)
		if refused {
			m.reviewSoon(r)
		}
	}
	if p := m.named(o.To); sender.reaches(p.node) {
		replied(m.answer(p, r, job{offered: true, displace: o.Displace, priority: planner.Priority(s.image, s.plan, o)}))
	} else {
		m.world.after(sender.node, offerTimeout, func() { replied(planner.CannotFetch) })
	}
}

// answer decides on an offer, and queues its job if the peer accepts.
func (m *mesh) answer(p *peer, r *record, j job) planner.Reply {
	own := r.on(p)
	if own != nil && own.failure != unfinished && m.world.now() < own.failedAt+placement.RefusalLife(0) {
		return planner.CannotFetch
	}
	if own != nil && own.job != nil {
		if own.job.offered {
			own.job.priority = j.priority
			m.work(p)
		}
		return planner.Accepted
	}
	var missing, queued int64
	for _, b := range r.blobs {
		if !p.blobs[b] {
			missing += b.size
		}
	}
	for _, other := range p.jobs {
		queued += other.bytes
	}
	reply := planner.Answer(missing, queued, func(bytes int64) bool { return m.accepts(p, r, bytes, j.displace) })
	if reply == planner.Accepted {
		j.bytes = missing
		m.addJob(m.replicaOn(p, r.version), j)
	}
	return reply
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
	for p.working < pacing.CopiesAtOnce+pacing.UrgentCopies {
		var next *job
		for _, j := range p.jobs {
			hasWorker := p.working < pacing.CopiesAtOnce || j.offered && planner.Urgent(j.priority)
			if !j.begun && hasWorker && (next == nil || j.priority < next.priority) {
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
	peersOnly := m.stateFor(p, r.record).image.BeingEvicted()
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
		if o != succeeded && peersOnly {
			m.abandon(r)
		}
		m.work(p)
	}
	holders := len(m.holdersSeenBy(p, r.record))
	goal := min(m.wanted(r.image), len(m.viewOf(p.seen.side).live))
	if !j.offered && holders > 0 && (holders >= goal || r.failures > 0) {
		finish(succeeded) // other peers have complete replicas, so this one may stay incomplete
		return
	}
	if j.offered && planner.Outdated(m.stateFor(p, r.record).image, j.priority) {
		j.offered = false // it does not count as a replica that was made
		finish(succeeded)
		return
	}
	fetch := func(b *blob, done func(outcome)) {
		m.fetch(p, want{blob: b, replica: r, background: true, displace: j.displace, peersOnly: peersOnly}, done)
	}
	fetch(r.manifest(), func(o outcome) {
		if o == succeeded {
			fetchAll(r.layers(), pacing.BlobsAtOnce, fetch, finish)
		} else {
			finish(o)
		}
	})
}

// abandon removes an incomplete replica of an image that other peers have evicted. A real peer does that at once, and
// declines offers for a while. Here the replica is what remembers the failure, so it stays for that long.
func (m *mesh) abandon(r *replica) {
	m.world.after(r.peer.node, placement.RefusalLife(0), func() {
		if !r.complete && r.inUse == 0 && r.on(r.peer) == r {
			m.release(r.peer, []*replica{r})
		}
	})
}
