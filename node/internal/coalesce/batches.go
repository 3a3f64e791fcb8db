package coalesce

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	// A batch begins when the one before it has finished, or has run for its spacing. The spacing starts small and grows while
	// batches overlap. Otherwise a rollout's first caller would fill its link with layers before the others read its manifest.
	minSpacing    = 5 * time.Millisecond
	maxSpacing    = 200 * time.Millisecond
	spacingGrowth = 8
	// batchLifetime ends a batch whose leader does not report.
	batchLifetime = 2 * time.Second
	maxBatches    = 4096
	// maxWaiting leaves most of a peer's capacity for calls to other methods.
	maxWaiting = 256
)

// batch is the callers that share one request.
type batch struct {
	id      uint64
	request joinRequest
	expiry  *time.Timer
	// begunAt is zero while callers may join.
	begunAt    time.Time
	spacing    time.Duration
	hasWaiters bool
	// answer is set before done is closed.
	answer *answer
	done   chan struct{}
}

// batches is a coordinator's side of the calls. It is safe for concurrent use.
type batches struct {
	mu      sync.Mutex
	byID    map[uint64]*batch
	newest  map[joinRequest]*batch
	waiting int
}

func newBatches() *batches {
	return &batches{byID: map[uint64]*batch{}, newest: map[joinRequest]*batch{}}
}

// join returns when the caller is to ask upstream, or has its answer. It returns at once for a caller that is alone.
func (b *batches) join(ctx context.Context, request joinRequest) joinReply {
	b.mu.Lock()
	defer b.mu.Unlock()
	newest := b.newest[request]
	switch {
	case newest != nil && request.Unhashed:
		return joinReply{NeedsHash: true}
	case newest != nil && b.waiting >= maxWaiting:
		return joinReply{Full: true}
	case newest != nil && newest.begunAt.IsZero():
		newest.hasWaiters = true
		if !b.await(ctx, newest, batchLifetime) {
			return joinReply{}
		}
		return joinReply{Answer: newest.answer}
	case len(b.byID) >= maxBatches:
		return joinReply{Full: true}
	}
	led := b.add(request)
	if request.Unhashed {
		return joinReply{} // until it expires, its batch only shows later callers that they are not alone
	}
	if newest != nil {
		led.spacing = min(spacingGrowth*newest.spacing, maxSpacing)
		b.await(ctx, newest, newest.spacing-time.Since(newest.begunAt))
	}
	led.begunAt = time.Now()
	return joinReply{Batch: led.id, HasWaiters: led.hasWaiters}
}

// add needs mu to be held.
func (b *batches) add(request joinRequest) *batch {
	// The number is random, so that a report from before a restart finds no batch. It is odd, and so never 0.
	added := &batch{id: rand.Uint64() | 1, request: request, spacing: minSpacing, done: make(chan struct{})}
	added.expiry = time.AfterFunc(batchLifetime, func() { b.finish(added.id, nil) })
	b.byID[added.id] = added
	b.newest[request] = added
	return added
}

// await needs mu to be held, and releases it while it waits.
func (b *batches) await(ctx context.Context, awaited *batch, timeout time.Duration) (finished bool) {
	b.waiting++
	b.mu.Unlock()
	select {
	case <-awaited.done:
		finished = true
	case <-time.After(timeout):
	case <-ctx.Done():
	}
	b.mu.Lock()
	b.waiting--
	return finished
}

// finish gives a batch's waiters the answer, which may be nil, and lets the next batch begin.
func (b *batches) finish(id uint64, got *answer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	finished := b.byID[id]
	if finished == nil {
		return
	}
	delete(b.byID, id)
	if b.newest[finished.request] == finished {
		delete(b.newest, finished.request)
	}
	finished.expiry.Stop()
	finished.answer = got
	close(finished.done)
}
