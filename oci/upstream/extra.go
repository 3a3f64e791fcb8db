package upstream

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	// extraPause is how long an extra request may be the cause of a refusal after it has ended, and how long none is sent
	// after that refusal.
	extraPause = 5 * time.Second
	// maxRetryPause is the longest Retry-After that a request waits for.
	maxRetryPause = 10 * time.Second
)

// extraRequests are the requests to one registry that are marked Range.Extra. If the registry limits connections or
// requests, they could use up the allowance that the other requests need.
type extraRequests struct {
	registry string

	mu        sync.Mutex
	open      map[*download]bool
	endedAt   time.Time // of the last one
	yieldedAt time.Time
}

func (c *Client) extraRequestsTo(registry string) *extraRequests {
	if known, found := c.extras.Get(registry); found {
		return known
	}
	fresh := &extraRequests{registry: registry, open: map[*download]bool{}}
	earlier, _, _ := c.extras.PeekOrAdd(registry, fresh)
	return cmp.Or(earlier, fresh)
}

// admit counts a download as open until its context ends.
func (e *extraRequests) admit(d *download) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if time.Since(e.yieldedAt) < extraPause {
		return e.noRoom()
	}
	e.open[d] = true
	context.AfterFunc(d.ctx, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.open, d)
		e.endedAt = time.Now()
	})
	return nil
}

// yield ends the extra requests, because another request was refused for overload.
func (e *extraRequests) yield() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.open) > 0 || time.Since(e.endedAt) < extraPause {
		e.yieldedAt = time.Now()
	}
	for d := range e.open {
		d.cancel(e.noRoom())
	}
}

func (e *extraRequests) justYielded() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return time.Since(e.yieldedAt) < extraPause
}

func (e *extraRequests) noRoom() error {
	return oci.Errorf(http.StatusTooManyRequests, "TOOMANYREQUESTS", "%s has no room for an additional connection", e.registry)
}

// overloaded reports whether err is what servers send at a limit on connections or requests.
func overloaded(err error) bool {
	status := oci.StatusOf(err)
	return status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable
}

// pauseAfterOverload says whether to repeat a refused operation, and after what least pause. It is repeated only if
// reading in ranges may have caused the refusal: with one request for each blob, the operation might have succeeded.
func (c *Client) pauseAfterOverload(op operation, err error) (pause time.Duration, repeat bool) {
	refusal, refused := errors.AsType[*oci.Error](err)
	if !refused || !overloaded(err) || op.extra {
		return 0, false
	}
	yielded := c.extraRequestsTo(op.repo.Registry).justYielded()
	if refusal.RetryAfter > maxRetryPause {
		return 0, yielded
	}
	return refusal.RetryAfter, yielded || op.source != nil && refusal.Status == http.StatusTooManyRequests
}
