package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/planner"
	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
	"github.com/kuik-mesh/kuik-mesh/node/rules/tags"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/clock"
)

// record is what the mesh knows of one version of an image. Every peer reads the same one.
type record struct {
	*version
	replicas []*replica
	// evictedAt is when a full cache last gave up a replica.
	lastUsed, evictedAt time.Duration
	// holders caches the names of the live holders in each partition. It is valid for holdersEpoch.
	holders      map[int][]string
	holdersEpoch int

	// states has the result of the last review in each partition.
	states map[int]*replicaState
	review clock.Alarm
	// completeCount counts the complete replicas on running peers, whether or not gossip has them as live.
	completeCount int
	history       []Count
}

// replica is what one peer has of one version.
type replica struct {
	*record
	peer              *peer
	complete, leaving bool
	completeAt        time.Duration
	kept              bool
	class             eviction.Class
	inUse             int
	promisedUntil     time.Duration

	job *job
	// failure is the result of the last attempt to complete it, which ended at failedAt.
	failure  outcome
	failedAt time.Duration
	failures int
}

func (r *record) on(p *peer) *replica {
	return first(p.replicas, func(other *replica) bool { return other.record == r })
}

func (r *record) heldBy(p *peer) bool {
	theirs := r.on(p)
	return theirs != nil && theirs.complete
}

func (m *mesh) wanted(i *image) int { return cmp.Or(i.Replicas, m.world.scenario.Peer.Replicas) }

func (m *mesh) recordFor(v *version) *record {
	r := m.recordOf[v]
	if r == nil {
		r = &record{version: v, holders: map[int][]string{}, states: map[int]*replicaState{}}
		m.recordOf[v] = r
		m.records = append(m.records, r)
		m.addToRepository(r)
	}
	return r
}

// addToRepository reviews the images that the new one moves to another group. A peer would within ten minutes.
func (m *mesh) addToRepository(added *record) {
	all := m.recordsIn[added.image.repo]
	m.recordsIn[added.image.repo] = append(all, added)
	if planner.Groups(len(all)) != planner.Groups(len(all)+1) {
		for _, r := range all {
			m.reviewSoon(r)
		}
	}
}

// replicaOn returns p's replica of a version, and adds an incomplete one if p has none.
func (m *mesh) replicaOn(p *peer, v *version) *replica {
	record := m.recordFor(v)
	r := record.on(p)
	if r == nil {
		r = &replica{record: record, peer: p, class: eviction.Protected}
		record.replicas = append(record.replicas, r)
		p.replicas = append(p.replicas, r)
	}
	return r
}

// updateReplica marks a replica as complete if its peer now has all the blobs, and schedules a review.
func (m *mesh) updateReplica(r *replica) {
	if !r.complete && !slices.ContainsFunc(r.blobs, func(b *blob) bool { return !r.peer.blobs[b] }) {
		r.complete = true
		r.completeAt = m.world.now()
		r.failure = unfinished
		if side := r.peer.seen.side; r.holders[side] != nil {
			r.holders[side] = append(r.holders[side], r.peer.name)
		}
		m.countReplica(r, +1)
	}
	m.reviewSoon(r.record)
}

func (m *mesh) countReplica(r *replica, change int) {
	r.completeCount += change
	r.history = append(r.history, Count{At: m.world.now(), Value: r.completeCount})
}

func (m *mesh) holdersSeenBy(p *peer, r *record) []string {
	if r.holdersEpoch != m.epoch {
		r.holdersEpoch = m.epoch
		clear(r.holders)
	}
	names := r.holders[p.seen.side]
	if names == nil {
		names = []string{}
		for _, theirs := range r.replicas {
			if theirs.complete && p.sees(theirs.peer.node) {
				names = append(names, theirs.peer.name)
			}
		}
		r.holders[p.seen.side] = names
	}
	return names
}

func (m *mesh) store(p *peer, b *blob) {
	p.blobs[b] = true
	m.stored[b] = append(m.stored[b], p)
	m.spaceChanged(p)
}

// release evicts replicas, and removes the blobs that the peer's other images do not list.
func (m *mesh) release(p *peer, going []*replica) {
	for _, r := range going {
		p.replicas = remove(p.replicas, r)
		r.replicas = remove(r.replicas, r)
		if r.complete {
			m.countReplica(r, -1)
		}
		r.complete = false
		clear(r.holders)
		m.reviewSoon(r.record)
	}
	listed := map[*blob]bool{}
	for _, r := range p.replicas {
		for _, b := range r.blobs {
			listed[b] = true
		}
	}
	for _, r := range going {
		for _, b := range r.blobs {
			if p.blobs[b] && !listed[b] {
				delete(p.blobs, b)
				p.used -= b.size
				m.stored[b] = remove(m.stored[b], p)
			}
		}
	}
	m.spaceChanged(p)
}

// cachedIn counts the images of a repository that exist at the start.
func (m *mesh) cachedIn(repo string) (images int) {
	for _, i := range m.world.images {
		if i.Cached && i.repo == repo {
			images++
		}
	}
	return images
}

// preload puts replicas on the holders that the scenario names, or else where placement would.
func (m *mesh) preload(i *image) {
	v := i.current()
	holders := i.Holders
	if len(holders) == 0 {
		var roomy []placement.Peer
		for _, p := range m.peers {
			if p.limit().Room(p.used) >= v.size {
				roomy = append(roomy, placement.Peer{Name: p.name, Zone: p.zone.name, Capacity: p.pool.Disk})
			}
		}
		for _, chosen := range placement.Place(planner.GroupOf(v.digest().String(), m.cachedIn(i.repo)).Key(i.repo), roomy, m.wanted(i)) {
			holders = append(holders, chosen.Name)
		}
	}
	// An image that fits nowhere counts as lost.
	m.recordFor(v).history = []Count{{}}
	for _, name := range holders {
		p := m.named(name)
		for _, b := range v.blobs {
			if !p.blobs[b] {
				p.used += b.size
				m.store(p, b)
			}
		}
		m.updateReplica(m.replicaOn(p, v))
		m.observe(p, tags.Move{}, v)
	}
}
