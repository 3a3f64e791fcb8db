package upstream

import (
	"context"
	"net/http"
	"sync"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// RefusalWatch exposes refusals by the registry or by the node's Hosts while other hosts are still being tried. It is
// for a caller that cannot wait for a host that hangs, and is safe for concurrent use.
type RefusalWatch struct {
	settled context.Context // done after Settle
	settle  context.CancelFunc

	mu      sync.Mutex
	refusal error
}

type watchKey struct{}

// NewRefusalWatch returns a watch that has seen nothing.
func NewRefusalWatch() *RefusalWatch {
	settled, settle := context.WithCancel(context.Background())
	return &RefusalWatch{settled: settled, settle: settle}
}

// Attach returns a context that makes the Client's calls report to the watch.
func (w *RefusalWatch) Attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, watchKey{}, w)
}

// Refusal returns a 401 or 403 if there was one, otherwise a 429, otherwise a 404, otherwise nil. It includes a Host's
// refusal of an anonymous caller, which the call itself would not return.
func (w *RefusalWatch) Refusal() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.refusal
}

// Settle makes every attached call, current or later, stop waiting as soon as it has a refusal that it can return.
func (w *RefusalWatch) Settle() { w.settle() }

func watchOf(ctx context.Context) *RefusalWatch {
	watch, _ := ctx.Value(watchKey{}).(*RefusalWatch)
	return watch
}

func (w *RefusalWatch) record(err error) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if precedence(err) > precedence(w.refusal) {
		w.refusal = err
	}
}

// The precedence of refusals, lowest first. One host's denial is not overruled by another host that only lacks the
// image.
const (
	precedenceNone = iota
	precedenceNotFound
	precedenceRateLimited
	precedenceDenied
)

func precedence(err error) int {
	switch oci.StatusOf(err) {
	case http.StatusUnauthorized, http.StatusForbidden:
		return precedenceDenied
	case http.StatusTooManyRequests:
		return precedenceRateLimited
	case http.StatusNotFound:
		return precedenceNotFound
	default:
		return precedenceNone
	}
}
