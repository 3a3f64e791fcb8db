// Package loop has what the background loops of peers and the controller share: waiting, waking, repeating and backing off.
package loop

import (
	"context"
	"time"
)

// Signal wakes one loop. Notifications that arrive while the loop is busy count as one.
type Signal chan struct{}

// NewSignal returns a Signal that has not been notified.
func NewSignal() Signal { return make(Signal, 1) }

// Notify wakes the loop, now or when it next waits. It never blocks.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait returns when the signal is notified, the timeout has passed or ctx has ended. It reports whether ctx is still live.
func (s Signal) Wait(ctx context.Context, timeout time.Duration) bool {
	select {
	case <-s:
	case <-time.After(timeout):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Sleep returns when the delay has passed or ctx has ended. It reports whether ctx is still live.
func Sleep(ctx context.Context, delay time.Duration) bool { return Signal(nil).Wait(ctx, delay) }

// Every calls work at once and then at each interval, until ctx ends.
// It calls it early when the channel that work last returned, which may be nil, delivers or is closed.
func Every(ctx context.Context, interval time.Duration, work func() (wake <-chan struct{})) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-work():
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
	}
}

// Backoff is an exponential back-off. It has no state, so the count of retries can be stored anywhere, even on a pod.
type Backoff struct{ Initial, Max time.Duration }

// Delay returns Initial doubled once for each earlier retry, but at most Max.
func (b Backoff) Delay(retries int) time.Duration {
	const maxDoublings = 16 // enough to reach any Max in use, and too few to overflow
	return min(b.Initial<<min(max(retries, 0), maxDoublings), b.Max)
}
