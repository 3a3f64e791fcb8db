package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
)

// outcome is how a pull or a download ended.
type outcome uint8

const (
	unfinished outcome = iota
	succeeded
	interrupted // its node died
	unavailable // upstream failed, and no replica was found
	limited     // upstream's rate limit refused it, and no replica was found
	noRoom
)

// fetcher gets one blob, and then calls done.
type fetcher func(b *blob, done func(outcome))

// pull is one runtime's pull of one image.
type pull struct {
	world   *world
	node    *node
	image   *image
	rollout *rollout
	// newest is upstream's version at the start, and version the one that the pull resolved to.
	newest, version *version
	from, to        time.Duration
	outcome         outcome
	// avoidable is set if the pull failed although upstream or a complete replica was reachable throughout.
	avoidable bool
	// fellBack is set if the pull fell back from upstream to the mesh, so that it may get an older version.
	fellBack bool
	then     func()
}

func (w *world) startPull(n *node, i *image, r *rollout, then func()) {
	p := &pull{world: w, node: n, image: i, rollout: r, newest: i.current(), from: w.now(), then: then}
	w.pulls = append(w.pulls, p)
	n.pulls = append(n.pulls, p)
	r.pulls = append(r.pulls, p)
	w.pulling++
	w.noteDemand()
	w.trace.pullStarted(p)
	// Add jitter, because runtimes that are told to pull together do not send their requests in the same instant.
	w.after(n, time.Duration(float64(w.scenario.Model.Start)*(0.75+w.jitter.Float64()/2)), func() { w.cache.pull(p) })
}

func (p *pull) end(o outcome) {
	if p.outcome != unfinished {
		return
	}
	n := p.node
	p.outcome = o
	p.to = p.world.now()
	p.world.pulling--
	n.pulls = remove(n.pulls, p)
	p.world.noteDemand()
	if o == succeeded {
		n.pulled[p.image] = p.version
	}
	p.world.clock.After(0, p.then)
}

// fetchLayers gets the layers that the runtime lacks, as many at a time as it and a peer allow.
func (p *pull) fetchLayers(fetch fetcher, done func(outcome)) {
	n := p.node
	missing := slices.DeleteFunc(slices.Clone(p.version.layers()), func(b *blob) bool { return n.layers[b] })
	fetchAll(missing, min(p.world.scenario.Model.LayersAtOnce, pacing.LayersAtOnce), func(b *blob, done func(outcome)) {
		fetch(b, func(o outcome) {
			if o == succeeded {
				n.layers[b] = true
			}
			done(o)
		})
	}, done)
}

// fetchAll fetches blobs, atOnce at a time. It calls done after the last one, or at the first failure.
func fetchAll(blobs []*blob, atOnce int, fetch fetcher, done func(outcome)) {
	if len(blobs) == 0 {
		done(succeeded)
		return
	}
	left := len(blobs)
	ended := false
	var next func()
	next = func() {
		if len(blobs) == 0 || ended {
			return
		}
		b := blobs[0]
		blobs = blobs[1:]
		fetch(b, func(o outcome) {
			left--
			if !ended && (o != succeeded || left == 0) {
				ended = true
				done(o)
			}
			next()
		})
	}
	for range atOnce {
		next()
	}
}
