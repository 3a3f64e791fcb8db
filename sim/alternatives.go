package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

type alternative struct {
	name  string
	build func(*world) cache
}

// alternatives returns the designs that the mesh is compared with. They are simple, optimistic models,
// not other projects' code: they have unlimited disks and notice failures at once.
func alternatives() []alternative {
	return []alternative{
		{"no cache", func(w *world) cache { return direct{w} }},
		{"central cache", newCentral},
		{"sharing without replication", func(w *world) cache { return &sharing{direct: direct{w}, holders: map[*blob][]*node{}} }},
	}
}

// direct models having no cache: every runtime pulls from upstream.
type direct struct{ world *world }

func (direct) preload(*image)            {}
func (direct) stopped(*node)             {}
func (direct) started(*node, bool)       {}
func (direct) membershipChanged([]*node) {}

func (d direct) pull(p *pull) {
	d.resolve(p.node, func(o outcome) {
		if o != succeeded {
			p.end(o)
			return
		}
		d.serve(p, p.image.current(), func(b *blob, done func(outcome)) { d.download(p.node, b, &flow.Buffer{Size: b.size}, done) })
	})
}

// resolve asks upstream about a tag.
func (d direct) resolve(n *node, done func(outcome)) {
	switch d.world.upstreamFor(n) {
	case scenario.Up:
		d.world.after(n, d.world.requestTime(), func() { done(succeeded) })
	case scenario.Down:
		d.world.after(n, d.world.requestTime(), func() { done(unavailable) })
	default:
		d.world.after(n, upstreamTimeout, func() { done(unavailable) })
	}
}

func (direct) serve(p *pull, v *version, fetch fetcher) {
	p.version = v
	fetch(v.manifest(), func(o outcome) {
		if o == succeeded {
			p.fetchLayers(fetch, p.end)
		} else {
			p.end(o)
		}
	})
}

// download fills the rest of a buffer from upstream.
func (d direct) download(n *node, b *blob, into *flow.Buffer, done func(outcome)) {
	d.resolve(n, func(o outcome) {
		switch {
		case o != succeeded || d.world.upstreamFor(n) != scenario.Up:
			done(unavailable)
		case d.world.rateLimit(b) > 0:
			done(limited)
		default:
			d.world.begin(&transfer{
				Flow: flow.Flow{Into: into, Done: func() { done(succeeded) }}, to: n,
				broken: func(bool) { done(unavailable) },
			})
		}
	})
}

// central is one pull-through cache on an extra machine in the first zone, with the fastest link of any node.
// It goes down with that zone, and runtimes that cannot reach it pull from upstream.
type central struct {
	direct
	host    *node
	entries map[*blob]*cached
	tags    map[*image]*version
}

type cached struct {
	flow.Buffer
	complete bool
	readers  []*transfer
}

func newCentral(w *world) cache {
	fastest := slices.MaxFunc(w.scenario.Pools, func(a, b scenario.Pool) int { return cmp.Compare(a.Link, b.Link) })
	host := w.newNode("central", w.zones[0], scenario.Pool{Link: fastest.Link})
	return &central{direct: direct{w}, host: host, entries: map[*blob]*cached{}, tags: map[*image]*version{}}
}

func (c *central) preload(i *image) {
	c.tags[i] = i.current()
	for _, b := range i.current().blobs {
		c.entries[b] = &cached{complete: true}
	}
}

func (c *central) stopped(n *node) {
	inZone := func(n *node) bool { return n.running && n.zone == c.host.zone }
	if c.host.running && n.zone == c.host.zone && !slices.ContainsFunc(c.world.nodes, inZone) {
		c.host.running = false
		c.host.life++
		for b, entry := range c.entries {
			if !entry.complete {
				delete(c.entries, b)
			}
		}
	}
}

func (c *central) started(n *node, _ bool) { c.host.running = c.host.running || n.zone == c.host.zone }

func (c *central) pull(p *pull) {
	if !p.node.reaches(c.host) {
		c.direct.pull(p)
		return
	}
	c.world.after(p.node, c.world.requestTime(), func() {
		v := c.tags[p.image]
		if c.world.upstreamFor(c.host) == scenario.Up {
			v = p.image.current()
		}
		if v == nil {
			p.end(unavailable)
			return
		}
		c.serve(p, v, func(b *blob, done func(outcome)) {
			c.read(p.node, b, func(o outcome) {
				if o == succeeded && b.manifest {
					c.tags[p.image] = v
				}
				done(o)
			})
		})
	})
}

func (c *central) read(n *node, b *blob, done func(outcome)) {
	into := &flow.Buffer{Size: b.size}
	goUpstream := func(bool) { c.download(n, b, into, done) }
	if !n.reaches(c.host) {
		goUpstream(false)
		return
	}
	entry := c.entries[b]
	if entry == nil {
		entry = c.fill(b)
	}
	t := &transfer{Flow: flow.Flow{Into: into, Done: func() { done(succeeded) }}, from: c.host, to: n, broken: goUpstream}
	if !entry.complete {
		t.From = &entry.Buffer
		entry.readers = append(entry.readers, t)
	}
	c.world.begin(t)
}

func (c *central) fill(b *blob) *cached {
	entry := &cached{Buffer: flow.Buffer{Size: b.size}}
	c.entries[b] = entry
	c.download(c.host, b, &entry.Buffer, func(o outcome) {
		readers := entry.readers
		entry.readers = nil
		entry.complete = o == succeeded
		if entry.complete {
			return
		}
		delete(c.entries, b)
		for _, t := range readers {
			if t.open {
				c.world.close(t)
				t.broken(false)
			}
		}
	})
	return entry
}

// sharing models peer-to-peer sharing without replication. A node reads each blob from a random
// node whose runtime has all of it, and from upstream if there is none.
type sharing struct {
	direct
	holders map[*blob][]*node
}

func (s *sharing) keep(n *node, b *blob) {
	n.layers[b] = true
	s.holders[b] = append(s.holders[b], n)
}

// preload leaves the image with one node, or with the holders that the scenario names.
func (s *sharing) preload(i *image) {
	names := i.Holders
	if len(names) == 0 {
		names = []string{s.world.nodes[s.world.chance.IntN(len(s.world.nodes))].name}
	}
	for _, name := range names {
		for _, b := range i.current().blobs {
			s.keep(s.world.byName[name], b)
		}
	}
}

func (s *sharing) holder(n *node, b *blob) *node {
	all := s.holders[b]
	for i, start := 0, s.world.chance.IntN(len(all)+1); i < len(all); i++ {
		if other := all[(start+i)%len(all)]; other.layers[b] && n.reaches(other) {
			return other
		}
	}
	return nil
}

func (s *sharing) pull(p *pull) {
	var wait time.Duration
	v := p.image.current()
	if s.world.upstreamFor(p.node) == scenario.Up {
		wait = s.world.requestTime()
	} else {
		for _, older := range p.image.versions {
			if s.holder(p.node, older.manifest()) != nil {
				v = older
			}
		}
	}
	s.world.after(p.node, wait, func() {
		s.serve(p, v, func(b *blob, done func(outcome)) {
			s.read(p.node, b, &flow.Buffer{Size: b.size}, func(o outcome) {
				if o == succeeded {
					s.keep(p.node, b)
				}
				done(o)
			})
		})
	})
}

func (s *sharing) read(n *node, b *blob, into *flow.Buffer, done func(outcome)) {
	switch from := s.holder(n, b); from {
	case nil:
		s.download(n, b, into, done)
	case n:
		done(succeeded)
	default:
		s.world.begin(&transfer{
			Flow: flow.Flow{Into: into, Done: func() { done(succeeded) }}, from: from, to: n,
			broken: func(bool) { s.read(n, b, into, done) },
		})
	}
}
