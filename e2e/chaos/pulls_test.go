//go:build e2e && linux

package chaos

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

const pullLimit = 30 * time.Second

// keepPulling is one client. It asks for tags, and for older images by digest, which the peer seldom has yet.
func (w *world) keepPulling(ctx context.Context, rng *rand.Rand) {
	for pause(ctx, between(rng, 50*time.Millisecond, 450*time.Millisecond)) {
		peer, kind := pick(rng, w.Peers), rng.IntN(10)
		settled := w.catalog.where(func(e entry) bool { return !e.settled.IsZero() })
		repository, older := moving(rng.IntN(movingTags)), settled[int(rng.Float64()*float64(len(settled)))]
		if kind == 0 {
			repository = pinned(rng.IntN(pinnedImages))
		}
		// A pull under way is finished and judged even when the run ends.
		switch pull := context.WithoutCancel(ctx); {
		case w.timeline.was(time.Now(), peer.Name, down):
		case kind < 6:
			w.pullTag(pull, peer, repository)
		default:
			w.pullImage(pull, peer, older, time.Now())
		}
	}
}

func (w *world) pullTag(ctx context.Context, peer *mesh.Peer, repository string) {
	ctx, cancel := context.WithTimeout(ctx, pullLimit)
	defer cancel()
	started := time.Now()
	complete := w.catalog.where(func(e entry) bool { return e.Repository == repository && e.settledBy(started) })
	floor := complete[len(complete)-1]

	d, err := peer.Client(w.up.Address(), repository).Resolve(ctx, tag)
	if err != nil {
		w.judge(peer, floor, started, err)
		return
	}
	got, pushed := w.catalog.find(repository, d)
	if !pushed {
		w.violation("%s resolved %s to %s, which was never pushed there", peer, repository, d)
		return
	}
	if got.serial < floor.serial && !w.timeline.was(started, anybody, cutOff) && !w.timeline.was(started, peer.Name, down, badNetwork) {
		w.violation("%s moved %s back to %s, though %s had all its replicas at %s", peer, repository, d, floor.Digest,
			floor.settled.Format(time.TimeOnly))
	}
	w.pullImage(ctx, peer, got, started)
}

func (w *world) pullImage(ctx context.Context, peer *mesh.Peer, image entry, started time.Time) {
	ctx, cancel := context.WithTimeout(ctx, pullLimit)
	defer cancel()
	err := peer.Client(w.up.Address(), image.Repository).Expect(ctx, image.Digest.String(), image.Digest)
	w.judge(peer, image, started, err)
	if err == nil && !w.timeline.was(started, peer.Name, down, cutOff, unsound) {
		w.catalog.update(image.serial, func(e *entry) { e.servedBy, e.servedAt = peer.Name, started })
	}
}

func (w *world) judge(peer *mesh.Peer, image entry, started time.Time, err error) {
	owed := w.owes(peer, image, started)
	w.tally.pulled(owed, err, time.Since(started))
	w.judgeDuration(peer, image, started)
	switch {
	case err != nil && strings.HasSuffix(err.Error(), "wrong bytes"):
		w.violation("%s served wrong bytes of %s@%s: %v", peer, image.Repository, image.Digest, err)
	case err != nil && owed:
		w.violation("%s failed a pull of %s@%s after %v (all replicas before it: %t, on %v): %v",
			peer, image.Repository, image.Digest, time.Since(started).Round(time.Millisecond), image.settledBy(started), image.holders, err)
	}
}

// owes reports whether the peer was healthy and could reach a replica, from started until now.
func (w *world) owes(peer *mesh.Peer, image entry, started time.Time) bool {
	switch {
	case w.timeline.was(started, peer.Name, down):
		return false
	case w.timeline.was(started, peer.Name, cutOff):
		// Its own replica is the only one that was in reach before, during and after the cut.
		return image.settledBy(started) && slices.Contains(image.holders, peer.Name)
	case w.upstreamServes(peer, image, started):
		return true
	case w.timeline.was(started, peer.Name, badNetwork):
		return image.settledBy(started) && slices.Contains(image.holders, peer.Name)
	default:
		return image.settledBy(started) // faults never touch all the holders
	}
}

// upstreamServes reports whether upstream has had the image and the peer a route to it, from started until now.
func (w *world) upstreamServes(peer *mesh.Peer, image entry, started time.Time) bool {
	return !image.pinned && !w.timeline.was(started, anybody, failing) && !w.timeline.was(started, peer.Name, noRoute)
}

// pullEverythingOffline shows that the replicas which were counted can be read.
func (w *world) pullEverythingOffline(ctx context.Context) {
	defer w.timeline.begin(failing, "upstream")()
	w.up.Fail(testregistry.Down)
	for i, image := range w.catalog.where(func(e entry) bool { return !e.settled.IsZero() }) {
		w.pullImage(ctx, w.Peers[i%peers], image, time.Now())
	}
}
