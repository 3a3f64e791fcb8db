package gc

import (
	"context"
	"math/rand/v2"
	"time"

	"golang.org/x/time/rate"
)

const (
	// scrubBurst is how many bytes the scrub takes from its rate limit at a time. Each blob
	// takes at least one burst, because for a small blob waking up costs more than reading.
	scrubBurst = 2 << 20
	// After a pass, the scrub pauses for pauseFactor times as long as the pass took, within these bounds.
	pauseFactor = 20
	minPause    = 2 * time.Second
	maxPause    = 24 * time.Hour
)

// scrub reads all content back, so that damage is found while other replicas still exist.
func (c *Collector) scrub(ctx context.Context) {
	if c.cfg.ScrubRate == 0 {
		return
	}
	limiter := rate.NewLimiter(rate.Limit(c.cfg.ScrubRate), scrubBurst)
	for pause := minPause; sleep(ctx, pause); {
		start := time.Now()
		blobs := c.cfg.Blobs.List()
		// The order differs each time, so that a peer that restarts often still covers everything.
		rand.Shuffle(len(blobs), func(i, j int) { blobs[i], blobs[j] = blobs[j], blobs[i] })
		for _, blob := range blobs {
			if ctx.Err() != nil {
				return
			}
			_ = c.cfg.Blobs.Scrub(ctx, blob.Digest, inBursts(limiter)) // the store reports damage itself
		}
		pause = min(max(pauseFactor*time.Since(start), minPause), maxPause)
	}
}

// inBursts returns a function that waits until n more bytes of one blob may be read.
func inBursts(limiter *rate.Limiter) func(ctx context.Context, n int) error {
	allowance := 0
	return func(ctx context.Context, n int) error {
		allowance -= n
		if allowance >= 0 {
			return nil
		}
		allowance += scrubBurst
		return limiter.WaitN(ctx, scrubBurst)
	}
}
