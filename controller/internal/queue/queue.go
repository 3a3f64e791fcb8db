// Package queue reconciles keys with a few workers, and retries those that fail.
package queue

import (
	"context"
	"log/slog"
	"sync"

	"k8s.io/client-go/util/workqueue"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

// Queue holds the keys that wait to be reconciled, each once.
type Queue = workqueue.TypedRateLimitingInterface[string]

// New returns a queue that delays the retries of each key by backoff. The caller must shut it down.
func New(backoff loop.Backoff) Queue {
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
