// Package loop runs a peer's periodic work.
package loop

import (
	"context"
	"time"
)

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

// Wake puts a signal in a channel with a capacity of one, unless a signal is already waiting there.
func Wake(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}
