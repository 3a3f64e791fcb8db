package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
)

const (
	spaceCheckAfter = 2 * time.Second
	maxChoices      = 8
)

func (p *peer) limit() eviction.Limit { return eviction.Limit(p.pool.Disk) }

func (m *mesh) room(p *peer) int64 { return p.limit().Room(p.committedBytes()) }

func (m *mesh) roomElsewhere(p *peer, size int64) bool {
	return slices.ContainsFunc(m.viewOf(p.seen.side).live, func(other *peer) bool { return other != p && m.room(other) >= size })
}

// committedBytes returns the size of the peer's wanted replicas.
// As in a real peer, a nearly empty cache skips the calculation and counts all its bytes.
func (p *peer) committedBytes() int64 {
	if p.used <= p.pool.Disk/8 {
		return p.used
	}
	if p.recount {
		p.recount = false
		p.committed = 0
		seen := map[*blob]bool{}
		for _, r := range p.replicas {
			for _, b := range r.blobs {
				if r.class >= eviction.Wanted && p.blobs[b] && !seen[b] {
					seen[b] = true
					p.committed += b.size
				}
			}
		}
	}
	return p.committed
}

func (m *mesh) spaceChanged(p *peer) {
	p.recount = true
	if p.used > p.pool.Disk/8 || slices.ContainsFunc(p.replicas, func(r *replica) bool { return r.leaving }) {
		p.spaceCheck.By(&m.world.clock, m.world.now()+spaceCheckAfter, func() { m.shed(p) })
	}
}

// shed marks some wanted replicas of an overfull peer as leaving, and clears those marks once the peer has room.
func (m *mesh) shed(p *peer) {
	leave := func(r *replica, leaving bool) {
		if r.leaving != leaving {
			r.leaving = leaving
			m.reviewSoon(r.record)
		}
	}
	switch excess := p.limit().Excess(p.committedBytes()); {
	case !p.running:
	case excess > 0 && m.roomElsewhere(p, 1):
		wanted := slices.DeleteFunc(m.replicasOn(p, nil), func(c eviction.Copy[*replica]) bool { return c.ID.class < eviction.Wanted })
		for _, r := range eviction.Shed(wanted, excess) {
			leave(r, true)
		}
	case p.limit().Room(p.used) > 0:
		for _, r := range p.replicas {
			leave(r, false)
		}
	}
}

// stateFor returns the result of an image's last review in the peer's partition.
func (m *mesh) stateFor(p *peer, r *record) *replicaState {
	if s := r.states[p.seen.side]; s != nil {
		return s
	}
	return m.assess(r, p.seen.side)
}

func (m *mesh) worthOf(p *peer, r *record) eviction.Worth {
	plan := m.stateFor(p, r).plan
	lastUsed := m.world.clock.Time().Add(r.lastUsed - m.world.now())
	return eviction.Worth{Pinned: r.image.Pinned, LastUsed: lastUsed, Copies: plan.Copies, Goal: plan.Goal}
}

func (m *mesh) worth(r *replica) eviction.Worth {
	worth := m.worthOf(r.peer, r.record)
	worth.Complete, worth.Kept = r.complete, r.kept
	return worth
}

func (m *mesh) replicasOn(p *peer, corrected map[*replica]eviction.Class) []eviction.Copy[*replica] {
	replicas := make([]eviction.Copy[*replica], len(p.replicas))
	for i, r := range p.replicas {
		worth := m.worth(r)
		replicas[i] = eviction.Copy[*replica]{ID: r, Class: max(worth.Class(), corrected[r]), LastUsed: worth.LastUsed}
		if r.inUse > 0 || m.world.now() < r.promisedUntil {
			replicas[i].Class = eviction.Protected
		}
		for _, b := range r.blobs {
			if p.blobs[b] {
				replicas[i].Blobs = append(replicas[i].Blobs, eviction.Blob{Digest: b.digest, Size: b.size})
			}
		}
	}
	return replicas
}

func (m *mesh) request(p *peer, bytes int64) eviction.Request {
	reading := map[string]bool{}
	for b := range p.reading {
		reading[b.digest] = true
	}
	return eviction.Request{Bytes: p.used + bytes - p.pool.Disk, Reading: func(digest string) bool { return reading[digest] }}
}

// accepts reports whether a peer has room for bytes more of an image, or may evict others for them.
func (m *mesh) accepts(p *peer, r *record, bytes int64, displace bool) bool {
	if bytes <= m.room(p) {
		return true
	}
	if !displace || r.size > p.pool.Disk {
		return false
	}
	request := m.request(p, bytes)
	request.DisplaceBefore = m.worthOf(p, r).DisplaceBefore(m.world.clock.Time(), true, nil)
	_, _, fits := eviction.Choose(m.replicasOn(p, nil), request)
	return request.Bytes <= 0 || fits
}

// makeRoom evicts what the rules allow to make room for a blob, and reports whether the blob fits.
func (m *mesh) makeRoom(p *peer, w want) bool {
	if p.used+w.size <= p.pool.Disk {
		return true
	}
	if w.size > p.pool.Disk {
		return false
	}
	request := m.request(p, w.size)
	r := w.replica
	request.Spare = p.limit().Spare()
	if r.size <= p.pool.Disk {
		roomElsewhere := func() bool { return m.roomElsewhere(p, r.size) }
		request.DisplaceBefore = m.worth(r).DisplaceBefore(m.world.clock.Time(), w.displace, roomElsewhere)
	}
	corrected := map[*replica]eviction.Class{}
	for range maxChoices {
		victims, _, _ := eviction.Choose(m.replicasOn(p, corrected), request)
		if len(victims) == 0 {
			return false
		}
		var going []*replica
		for _, victim := range victims {
			if worth := m.worth(victim.ID); victim.Class == eviction.Surplus && !worth.Vouched(m.confirm(victim.ID)) {
				corrected[victim.ID] = worth.Needed()
			} else {
				going = append(going, victim.ID)
			}
		}
		if len(going) == len(victims) {
			for _, evicted := range going {
				evicted.evictedAt = m.world.now()
			}
			m.release(p, going)
			m.evictions += len(going)
			return p.used+w.size <= p.pool.Disk
		}
	}
	return false
}

// confirm counts the wanted holders that confirm their replicas. Each of them may then not evict its own for a while.
func (m *mesh) confirm(r *replica) (confirmations int) {
	for _, name := range m.stateFor(r.peer, r.record).plan.Keep {
		if holder := m.named(name); r.peer.reaches(holder.node) && r.heldBy(holder) {
			r.on(holder).promisedUntil = m.world.now() + eviction.PromiseFor
			confirmations++
		}
	}
	return confirmations
}
