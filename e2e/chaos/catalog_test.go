//go:build e2e && linux

package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	movingTags   = 6
	pinnedImages = 3
	tag          = "prod"
)

// entry is an image that was pushed, and what has become of it.
type entry struct {
	origin.Image
	// serial grows with each push, so a tag's newer image has the larger one.
	serial int
	// pinned images are deleted upstream: the mesh cannot make up for losing one.
	pinned bool
	// servedBy is the last peer in good order that served a pull of it.
	servedBy string
	servedAt time.Time
	// settled is when it was first seen with all its replicas, and holders who had them when last seen.
	settled time.Time
	holders []string
}

func (e entry) settledBy(t time.Time) bool { return !e.settled.IsZero() && e.settled.Before(t) }

type catalog struct {
	mu      sync.Mutex
	entries []entry
}

func (c *catalog) where(keep func(entry) bool) []entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	var kept []entry
	for _, e := range c.entries {
		if keep(e) {
			kept = append(kept, e)
		}
	}
	return kept
}

func (c *catalog) find(repository string, d digest.Digest) (entry, bool) {
	found := c.where(func(e entry) bool { return e.Digest == d && e.Repository == repository })
	if len(found) == 0 {
		return entry{}, false
	}
	return found[0], true
}

func (c *catalog) update(serial int, change func(*entry)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change(&c.entries[serial])
}

// push moves the repository's tag. No client can see the image before the catalog has it.
func (w *world) push(repository string, pinned bool, layers ...int64) entry {
	w.catalog.mu.Lock()
	defer w.catalog.mu.Unlock()
	e := entry{Image: w.up.PushNew(repository, tag, layers...), serial: len(w.catalog.entries), pinned: pinned}
	w.catalog.entries = append(w.catalog.entries, e)
	return e
}

func moving(i int) string { return fmt.Sprint("moving/app", i) }
func pinned(i int) string { return fmt.Sprint("pinned/app", i) }

// stock gives every repository an image with all its replicas, before any fault.
func (w *world) stock(ctx context.Context) {
	pins := api.PinSet{Owner: "chaos"}
	for i := range movingTags + pinnedImages {
		var e entry
		if i < movingTags {
			e = w.push(moving(i), false, 100<<10, 4<<10)
		} else {
			e = w.push(pinned(i-movingTags), true, 2<<20, 100<<10)
			pins.Pins = append(pins.Pins, api.Pin{Image: w.up.Address() + "/" + e.Repository + "@" + e.Digest.String()})
		}
		require.NoError(w.t, w.Peers[i%peers].Client(w.up.Address(), e.Repository).Expect(ctx, tag, e.Digest))
		w.catalog.update(e.serial, func(e *entry) { e.servedBy, e.servedAt = w.Peers[i%peers].Name, time.Now() })
	}
	_, err := w.Peers[0].API.SetPins(ctx, pins)
	require.NoError(w.t, err)
	require.NoError(w.t, w.converge(ctx, true))
	for _, e := range w.catalog.where(func(e entry) bool { return e.pinned }) {
		w.up.DeleteImage(e.Repository, e.Image.Image)
	}
}

func (w *world) moveTags(ctx context.Context, rng *rand.Rand) {
	for pause(ctx, between(rng, 500*time.Millisecond, 2*time.Second)) {
		// Most layers are small, to keep the run short; some span several checksummed chunks.
		sizes := slices.Concat(slices.Repeat([]int64{1 << 10, 30 << 10, 200 << 10}, 6), []int64{3 << 20})
		w.push(moving(rng.IntN(movingTags)), false, pick(rng, sizes), 4<<10)
	}
}
