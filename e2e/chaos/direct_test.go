//go:build e2e && linux

package chaos

import (
	"context"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
)

// A pull may take slack, to pass over two sick peers, and slowdown times as long as a direct pull did meanwhile.
const (
	slack    = 5 * time.Second
	slowdown = 10
)

const directInterval = 100 * time.Millisecond

// directPulls times pulls without a peer throughout the run, so that a busy machine is not taken for a slow mesh.
type directPulls struct {
	mu    sync.Mutex
	spans []span
}

type span struct {
	started time.Time
	ended   time.Time // zero while it lasts
}

func (d *directPulls) time(pull func() error) error {
	d.mu.Lock()
	i := len(d.spans)
	d.spans = append(d.spans, span{started: time.Now()})
	d.mu.Unlock()
	err := pull()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.spans[i].ended = time.Now()
	return err
}

// longest returns the duration of the slowest direct pull that has been under way since then.
func (d *directPulls) longest(since time.Time) (longest time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range d.spans {
		if s.ended.IsZero() {
			longest = max(longest, time.Since(s.started))
		} else if s.ended.After(since) {
			longest = max(longest, s.ended.Sub(s.started))
		}
	}
	return max(longest-directInterval, 0)
}

// keepPullingDirectly uses a registry of its own, which no fault touches.
func (w *world) keepPullingDirectly(ctx context.Context) {
	registry, err := origin.Start(w.upHost)
	if err != nil {
		w.violation("starting the registry for direct pulls: %v", err)
		return
	}
	defer registry.Close()
	image := registry.PushNew("direct/app", tag, rolloutLayer, 4<<10)
	client := mesh.NewClient(w.upHost, registry.Address(), image.Repository)
	for ctx.Err() == nil {
		// The pause is timed too, so that no stall of the machine falls between two samples.
		err := w.direct.time(func() error {
			pause(ctx, directInterval)
			return client.Expect(ctx, tag, image.Digest)
		})
		if err != nil && ctx.Err() == nil {
			w.violation("a direct pull failed: %v", err)
		}
	}
}

// judgeDuration compares a pull with a direct one, if the peer's node could have made that at full speed.
func (w *world) judgeDuration(peer *mesh.Peer, image entry, started time.Time) {
	if !w.upstreamServes(peer, image, started) || w.timeline.was(started, peer.Name, down, cutOff, badNetwork) {
		return
	}
	took, direct := time.Since(started), w.direct.longest(started)
	w.tally.compared(took)
	if took > slack+slowdown*direct {
		w.violation("%s took %v to pull %s@%s, while a direct pull took at most %v",
			peer, took.Round(time.Millisecond), image.Repository, image.Digest, direct.Round(time.Millisecond))
	}
}
