// Package manifestpool bounds the memory that large manifests take. Callers of the same manifest take turns, so that the
// later ones can use what the first has read. Different manifests wait for room.
package manifestpool

import (
	"context"
	"fmt"
	"sync"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/semaphore"

	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	// maxSmallSize is small enough for every request at the endpoint to have a copy.
	maxSmallSize = 32 << 10
	capacity     = 2 * manifest.MaxSize
)

// IsLarge reports whether a manifest needs a Slot. The others must not take one, so that they never wait.
func IsLarge(item record.Item) bool { return item.Size > maxSmallSize }

// Pool is safe for concurrent use.
type Pool struct {
	room *semaphore.Weighted

	mu    sync.Mutex
	slots map[key]*Slot
}

// key includes the repository, because a manifest's bytes must not reach a repository that has not shown that it has them.
type key struct {
	repo   ref.Repository
	digest digest.Digest
	size   int64
}

// New returns an empty Pool.
func New() *Pool { return &Pool{room: semaphore.NewWeighted(capacity), slots: map[key]*Slot{}} }

// Slot is the room for one manifest. It lasts until all of its callers have released it.
type Slot struct {
	// Body and Source are for the caller whose turn it is to set, and for later ones to use.
	Body   []byte
	Source metrics.Source

	pool     *Pool
	key      key
	turn     chan struct{}
	reserved int64 // guarded by turn
	callers  int   // guarded by the pool's mutex
}

// Acquire waits for the caller's turn and for room. The caller must then call EndTurn and Release, in that order.
func (p *Pool) Acquire(ctx context.Context, repo ref.Repository, item record.Item) (*Slot, error) {
	slot := p.join(key{repo, item.Digest, item.Size})
	if !slot.awaitTurn(ctx) {
		slot.Release()
		return nil, fmt.Errorf("manifest %s has waited for other large manifests to be read; try again: %w", item.Digest, context.Cause(ctx))
	}
	return slot, nil
}

func (p *Pool) join(k key) *Slot {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.slots[k] == nil {
		p.slots[k] = &Slot{pool: p, key: k, turn: make(chan struct{}, 1)}
	}
	p.slots[k].callers++
	return p.slots[k]
}

func (s *Slot) awaitTurn(ctx context.Context) bool {
	select {
	case s.turn <- struct{}{}:
	case <-ctx.Done():
		return false
	}
	if s.reserved > 0 {
		return true
	}
	size := min(s.key.size, manifest.MaxSize) // a larger one is refused unread
	if err := s.pool.room.Acquire(ctx, size); err != nil {
		s.EndTurn()
		return false
	}
	s.reserved = size
	return true
}

// EndTurn admits the next caller of this manifest.
func (s *Slot) EndTurn() { <-s.turn }

// Release says that the caller no longer refers to the manifest's bytes.
func (s *Slot) Release() {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.callers--
	if s.callers == 0 {
		delete(s.pool.slots, s.key)
		s.pool.room.Release(s.reserved)
	}
}
