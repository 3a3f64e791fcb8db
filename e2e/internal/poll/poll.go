// Package poll waits for other processes to reach a state.
package poll

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const interval = 25 * time.Millisecond

// ErrPermanent ends the wait at once when a check wraps it in its error.
var ErrPermanent = errors.New("giving up")

// Until repeats check until it returns nil. Past the limit it fails with the last reason given.
func Until(ctx context.Context, limit time.Duration, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var reason error
	for {
		started := time.Now()
		err := check(ctx)
		if err == nil || errors.Is(err, ErrPermanent) {
			return err
		}
		if reason == nil || ctx.Err() == nil {
			reason = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("after %v: %w", limit, reason)
		// A costly check is repeated less often, so that waiting does not become the load.
		case <-time.After(max(interval, min(2*time.Since(started), time.Second))):
		}
	}
}
