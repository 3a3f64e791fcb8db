package sim

import (
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/rules/tags"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

const (
	// A scenario has one registry and no credentials.
	registry    = "upstream"
	anonymous   = ""
	maxAttempts = 3
)

// tag is a tag's record. A peer sees the shared history, and the writes that have reached its partition.
type tag struct {
	writes []tagWrite
	// shared is the history that every peer has.
	shared []tags.Move
}

type tagWrite struct {
	tags.Move
	by *peer
}

// history returns the tag's history as p sees it. It also moves the writes that have reached the main partition
// into the shared history. A write is known in its writer's partition, and wherever its image has a replica.
func (m *mesh) history(p *peer, i *image) []tags.Move {
	t := &i.tag
	var own []tags.Move
	t.writes = slices.DeleteFunc(t.writes, func(w tagWrite) bool {
		known := func(side int) bool {
			r := m.recordOf[i.versionOf(w.Move)]
			return w.by.side == side || r != nil && slices.ContainsFunc(r.replicas, func(r *replica) bool { return r.peer.side == side })
		}
		if known(0) {
			t.shared = tags.Merge(t.shared, []tags.Move{w.Move})
			return true
		}
		if known(p.side) {
			own = append(own, w.Move)
		}
		return false
	})
	if own == nil {
		return t.shared
	}
	return tags.Merge(t.shared, own)
}

func (m *mesh) head(p *peer, i *image) (head tags.Move) {
	if history := m.history(p, i); len(history) > 0 {
		return history[0]
	}
	return head
}

func (i *image) versionOf(move tags.Move) *version {
	return first(i.versions, func(v *version) bool { return v.digest() == move.Digest })
}

// observe writes upstream's response to a tag's record, unless the record has changed since before was read.
func (m *mesh) observe(p *peer, before tags.Move, answer *version) (askAgain bool) {
	i := answer.image
	after := m.head(p, i)
	head, askAgain := tags.Observe(before, after, answer.digest(), m.world.clock.Time(), p.name)
	if !askAgain && head != after {
		i.tag.writes = append(i.tag.writes, tagWrite{head, p})
		head = m.head(p, i)
		if after != (tags.Move{}) && i.versionOf(head).number < i.versionOf(after).number {
			m.rewinds++
		}
	}
	return askAgain
}

// standIn returns the version that the mesh serves for a tag when upstream is unavailable.
func (m *mesh) standIn(p *peer, i *image) (*version, tags.Presence) {
	var versions []*version
	for _, move := range m.history(p, i) {
		versions = append(versions, i.versionOf(move))
	}
	return tags.StandIn(versions, func(v *version) tags.Presence {
		switch r := m.recordOf[v]; {
		case r == nil:
			return tags.Absent
		case len(m.holdersSeenBy(p, r)) > 0:
			return tags.Whole
		case slices.ContainsFunc(r.replicas, func(r *replica) bool { return r.peer.blobs[v.manifest()] }):
			return tags.Partial
		default:
			return tags.Absent
		}
	})
}

// meshPull is a pull through a peer.
type meshPull struct {
	*pull
	m *mesh
	p *peer
}

func (m *mesh) pull(p *pull) {
	through := meshPull{p, m, m.peers[p.node.index]}
	m.readRecords(through.p, p.image.repo, func() { through.resolve(1) })
}

func (p meshPull) resolve(attempt int) {
	m := p.m
	b := p.p.breaker
	_, presence := m.standIn(p.p, p.image)
	switch state := m.world.upstreamFor(p.node); {
	case presence == tags.Whole && b.Paused(m.world.clock.Time(), registry, anonymous):
		p.fallBack(limited)
	case state == scenario.Down:
		m.world.after(p.node, m.world.requestTime(), func() {
			b.Failed(m.world.clock.Time(), registry)
			p.fallBack(unavailable)
		})
	case state == scenario.Silent:
		m.world.after(p.node, b.Patience(m.world.clock.Time(), registry), func() {
			if _, presence := m.standIn(p.p, p.image); presence != tags.Whole {
				m.world.after(p.node, upstreamTimeout, func() { p.afterTimeout(attempt) })
				return
			}
			b.Silent(m.world.clock.Time(), registry)
			p.fallBack(unavailable)
		})
	default:
		before := m.head(p.p, p.image)
		answer := p.image.current()
		m.world.after(p.node, m.world.requestTime(), func() {
			b.Answered(registry)
			if m.observe(p.p, before, answer) && attempt < maxAttempts {
				p.resolve(attempt + 1)
			} else {
				p.serve(answer, p.fallBack)
			}
		})
	}
}

// afterTimeout continues a pull that had to wait for an unresponsive upstream, because the mesh had no complete replica.
func (p meshPull) afterTimeout(attempt int) {
	if p.world.upstreamFor(p.node) == scenario.Up {
		p.resolve(attempt)
	} else {
		p.fallBack(unavailable)
	}
}

func (p meshPull) fallBack(cause outcome) {
	p.version = nil
	p.fellBack = true
	if v, presence := p.m.standIn(p.p, p.image); presence == tags.Absent {
		p.finish(cause)
	} else {
		p.serve(v, p.finish)
	}
}

// serve gets a version's manifest and then its layers. It calls noManifest if the manifest cannot be had.
func (p meshPull) serve(v *version, noManifest func(outcome)) {
	m := p.m
	r := m.replicaOn(p.p, v)
	p.version = v
	r.lastUsed = m.world.now()
	r.inUse++
	fetch := func(b *blob, done func(outcome)) { m.fetch(p.p, want{blob: b, replica: r}, done) }
	fetch(v.manifest(), func(o outcome) {
		if o != succeeded {
			r.inUse--
			if r.inUse == 0 && r.job == nil && !p.p.blobs[v.manifest()] {
				m.release(p.p, []*replica{r})
			}
			noManifest(o)
			return
		}
		p.fetchLayers(fetch, func(o outcome) {
			r.inUse--
			m.updateReplica(r)
			if !r.complete {
				m.addJob(r, job{})
			}
			p.finish(o)
		})
	})
}

func (p meshPull) finish(o outcome) {
	steady := p.world.cutAt+p.world.detection() < p.from || p.world.sides == 0
	troubled := p.world.upstreamFor(p.node) != scenario.Up || p.world.upstream.troubleAt >= p.from || !steady
	p.avoidable = o != succeeded && (!troubled && o != limited || steady && p.hadReplicaThroughout())
	p.end(o)
}

// hadReplicaThroughout reports whether some peer has been reachable, and has had a complete replica, since before
// the pull began. The replica must be of the version that the pull resolved to, or of any if it resolved to none.
func (p meshPull) hadReplicaThroughout() bool {
	return slices.ContainsFunc(p.image.versions, func(v *version) bool {
		r := p.m.recordOf[v]
		return r != nil && (p.version == nil || p.version == v) && slices.ContainsFunc(r.replicas, func(r *replica) bool {
			return r.complete && p.node.reaches(r.peer.node) && max(r.completeAt, r.peer.startedAt) <= p.from
		})
	})
}
