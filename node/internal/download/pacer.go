package download

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/time/rate"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// busyFor is how long background traffic yields after a pull, or an expedited transfer, has moved bytes.
const busyFor = 250 * time.Millisecond

// pacer keeps background traffic under its cap, and out of the way of pulls.
type pacer struct {
	up, down lane
	// upstream is down, and a cap of its own.
	upstream       lane
	lastForeground atomic.Int64
	expedited      expedited
}

// lane has caps that always hold, and one for while pulls are moving bytes.
type lane struct {
	caps     []*rate.Limiter
	yielding *rate.Limiter
}

func newPacer(bytesPerSecond, fromUpstream int64) *pacer {
	// A burst of some milliseconds makes up for timers that fire late.
	limiter := func(limit int64) *rate.Limiter {
		return rate.NewLimiter(rate.Limit(limit), int(max(store.ChunkSize, limit/50)))
	}
	newLane := func() lane {
		return lane{[]*rate.Limiter{limiter(bytesPerSecond)}, limiter(pacing.Yielded(bytesPerSecond))}
	}
	p := &pacer{up: newLane(), down: newLane()}
	if p.upstream = p.down; fromUpstream > 0 {
		p.upstream.caps = slices.Concat(p.down.caps, []*rate.Limiter{limiter(fromUpstream)})
	}
	return p
}

func (p *pacer) noteForeground() { p.lastForeground.Store(time.Now().UnixNano()) }

// wait pays for n bytes of a blob, at most a chunk. It returns early when ctx ends or hurried fires.
func (p *pacer) wait(ctx context.Context, l lane, blob digest.Digest, n int, hurried <-chan struct{}) {
	now := time.Now()
	var delay time.Duration
	for _, limiter := range l.caps {
		delay = max(delay, limiter.ReserveN(now, n).DelayFrom(now))
	}
	if p.expedited.has(blob) {
		p.noteForeground()
	} else if now.Sub(time.Unix(0, p.lastForeground.Load())) < busyFor {
		delay = max(delay, l.yielding.ReserveN(now, n).DelayFrom(now))
	}
	if delay > 0 {
		select {
		case <-time.After(delay):
		case <-hurried:
		case <-ctx.Done():
		}
	}
}
