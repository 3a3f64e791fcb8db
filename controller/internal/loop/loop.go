// Package loop has what the controller's control loops share: waiting, waking, backing off and working through a queue.
package loop

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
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

// Backoff is an exponential back-off. It has no state, so the count of retries can be stored anywhere, even on a pod.
type Backoff struct{ Initial, Max time.Duration }

// Delay returns Initial doubled once for each earlier retry, but at most Max.
func (b Backoff) Delay(retries int) time.Duration {
	const maxDoublings = 16 // enough to reach any Max in use, and too few to overflow
	return min(b.Initial<<min(max(retries, 0), maxDoublings), b.Max)
}

// Queue holds the keys that wait to be reconciled, each once.
type Queue = workqueue.TypedRateLimitingInterface[string]

// NewQueue returns a queue that delays the retries of each key by backoff. The caller must shut it down.
func NewQueue(backoff Backoff) Queue {
	return workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](backoff.Initial, backoff.Max))
}

// Process calls reconcile for the keys of a queue until ctx ends, and then shuts the queue down.
// A key that fails is retried, and the failure is logged under keyName.
func Process(ctx context.Context, queue Queue, log *slog.Logger, keyName string, reconcile func(context.Context, string) error) {
	const workers = 4
	context.AfterFunc(ctx, queue.ShutDown)
	var running sync.WaitGroup
	defer running.Wait()
	for range workers {
		running.Go(func() {
			for ctx.Err() == nil {
				key, shutDown := queue.Get()
				if shutDown {
					return
				}
				if err := reconcile(ctx, key); err != nil && ctx.Err() == nil {
					log.Warn("reconciling failed and will be retried", keyName, key, "error", err)
					queue.AddRateLimited(key)
				} else {
					queue.Forget(key)
				}
				queue.Done(key)
			}
		})
	}
}
