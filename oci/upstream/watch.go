package upstream

import (
	"context"
	"net/http"
	"sync"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// RefusalWatch shows what the registry or one of the node's Hosts has refused while other sources are
// still being asked. It is for a caller that cannot wait for a source that hangs, and is safe for concurrent use.
type RefusalWatch struct {
	settled chan struct{}
	settle  sync.Once

	mu      sync.Mutex
	refusal error
}

type watchKey struct{}

// NewRefusalWatch returns a watch that has seen nothing.
func NewRefusalWatch() *RefusalWatch { return &RefusalWatch{settled: make(chan struct{})} }

// Attach returns a context whose questions report to the watch.
func (w *RefusalWatch) Attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, watchKey{}, w)
}

// Refusal returns a 401 or 403 if there was one, else a 429, else a 404, else nil.
// It includes a Host's refusal of an anonymous caller, which is no verdict.
func (w *RefusalWatch) Refusal() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.refusal
}

// Settle makes each question, now and later, stop waiting as soon as it has a refusal that counts.
func (w *RefusalWatch) Settle() { w.settle.Do(func() { close(w.settled) }) }

func watchOf(ctx context.Context) *RefusalWatch {
	watch, _ := ctx.Value(watchKey{}).(*RefusalWatch)
	return watch
}

func (w *RefusalWatch) note(err error) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if weight(err) > weight(w.refusal) {
		w.refusal = err
	}
}

// The weights of refusals. One source's denial is not undone by another that merely lacks the image.
const (
	weightNone = iota
	weightMissing
	weightLimited
	weightDenied
)

func weight(err error) int {
	switch oci.StatusOf(err) {
	case http.StatusUnauthorized, http.StatusForbidden:
		return weightDenied
	case http.StatusTooManyRequests:
		return weightLimited
	case http.StatusNotFound:
		return weightMissing
	default:
		return weightNone
	}
}
