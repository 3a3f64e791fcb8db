package download

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

const (
	// A pause in its requests shows that the runtime does not want the layers it has passed over.
	// One that has many open is likely asking for all, and gets longer.
	settleEach = 50 * time.Millisecond
	maxSettle  = 500 * time.Millisecond
	// maxTurnWait keeps layers that hang from holding up the others, and is well within a runtime's wait for headers.
	maxTurnWait = 10 * time.Second
)

// turns queues the downloads of each image in the manifest's order. A runtime may ask for all layers at once,
// in any order; peers that each began with different ones could not feed each other.
type turns struct {
	mu     sync.Mutex
	queues map[string]*queue
}

type queue struct {
	waiting []*turn // by position
	running int
	// width is how many may run when the next is not early. It grows with each pause, and each layer that ends.
	width int
	pause *time.Timer
}

type turn struct {
	position int
	// early means that few layers before it are missing.
	early bool
	come  chan struct{}
}

func (e *Engine) awaitTurn(want Request) (release func()) {
	if want.Background || want.Item.Size <= store.ChunkSize {
		return func() {}
	}
	missing := 0
	for _, item := range want.Before {
		if item.Size > store.ChunkSize && !e.cfg.Store.Has(item.Digest, item.Size) {
			if missing++; missing == pacing.LayersAtOnce {
				break
			}
		}
	}
	return e.turns.take(e.ctx, want.Repo.String()+"@"+want.Image.String(), len(want.Before), missing < pacing.LayersAtOnce)
}

// take waits for a turn, which lasts until release is called.
func (t *turns) take(ctx context.Context, image string, position int, early bool) (release func()) {
	own := &turn{position, early, make(chan struct{})}
	q := t.enqueue(image, own)
	ctx, cancel := context.WithTimeout(ctx, maxTurnWait)
	defer cancel()
	select {
	case <-own.come:
	case <-ctx.Done():
		t.mu.Lock()
		if at := slices.Index(q.waiting, own); at >= 0 {
			q.start(at)
		}
		t.mu.Unlock()
	}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		q.running, q.width = q.running-1, q.width+1
		if q.advance(); q.running+len(q.waiting) == 0 {
			q.pause.Stop()
			delete(t.queues, image)
		}
	}
}

func (t *turns) enqueue(image string, own *turn) *queue {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.queues == nil {
		t.queues = map[string]*queue{}
	}
	q := t.queues[image]
	if q == nil {
		q = &queue{}
		q.pause = time.AfterFunc(maxSettle, func() {
			t.mu.Lock()
			defer t.mu.Unlock()
			if len(q.waiting) > 0 && q.width < pacing.LayersAtOnce {
				q.width++
				q.advance()
				q.pause.Reset(settleEach)
			}
		})
		t.queues[image] = q
	}
	at, _ := slices.BinarySearchFunc(q.waiting, own.position+1, func(other *turn, after int) int { return other.position - after })
	q.waiting = slices.Insert(q.waiting, at, own)
	q.pause.Reset(min(time.Duration(len(q.waiting))*settleEach, maxSettle))
	q.advance()
	return q
}

func (q *queue) advance() {
	for len(q.waiting) > 0 && q.running < pacing.LayersAtOnce && (q.running < q.width || q.waiting[0].early) {
		q.start(0)
	}
}

func (q *queue) start(at int) {
	close(q.waiting[at].come)
	q.waiting = slices.Delete(q.waiting, at, at+1)
	q.running++
	q.width = max(q.width, q.running)
}
