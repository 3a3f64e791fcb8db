// Package breaker is a circuit breaker for registries. It remembers that a registry has timed out or
// has sent Retry-After, so that pulls which the mesh can answer do not each wait for it. It does no I/O.
//
// A registry that fails immediately needs no breaker: trying it again costs nothing,
// and the very next pull notices when it is back.
package breaker

import (
	"cmp"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const (
	// fullTimeout is how long a pull that the mesh can answer waits for upstream.
	fullTimeout = 2 * time.Second
	// shortTimeout replaces fullTimeout while the registry is known to be unresponsive.
	shortTimeout = 200 * time.Millisecond

	defaultPause = 10 * time.Second
	maxPause     = time.Hour
	// forgetAfter is how long after its last timeout a registry counts as unresponsive.
	forgetAfter = 5 * time.Minute
	maxTracked  = 1024
)

type pauseKey struct{ registry, credential string }

// Breaker tracks unresponsive registries and rate-limit pauses. It is not safe for concurrent use.
type Breaker struct {
	// timedOut has the time of each registry's last timeout.
	timedOut *simplelru.LRU[string, time.Time]
	pauses   *simplelru.LRU[pauseKey, time.Time]
}

// New returns a closed breaker.
func New() *Breaker {
	// Neither fails for a positive size.
	timedOut, _ := simplelru.NewLRU[string, time.Time](maxTracked, nil)
	pauses, _ := simplelru.NewLRU[pauseKey, time.Time](maxTracked, nil)
	return &Breaker{timedOut, pauses}
}

// Silent records that a request to the registry timed out.
func (b *Breaker) Silent(now time.Time, registry string) { b.timedOut.Add(registry, now) }

// Failed records an outage. If the registry has timed out before, it goes on counting as unresponsive.
func (b *Breaker) Failed(now time.Time, registry string) {
	if b.timedOut.Contains(registry) {
		b.Silent(now, registry)
	}
}

// Answered records that the registry responded, which restores the full timeout.
func (b *Breaker) Answered(registry string) { b.timedOut.Remove(registry) }

// Pause honours a Retry-After; 0 means a default pause. Rate limits apply to a credential,
// so requests with other credentials continue.
func (b *Breaker) Pause(now time.Time, registry, credential string, retryAfter time.Duration) {
	b.pauses.Add(pauseKey{registry, credential}, now.Add(min(cmp.Or(retryAfter, defaultPause), maxPause)))
}

// Resume ends a pause, for a credential that upstream has just served.
func (b *Breaker) Resume(registry, credential string) {
	b.pauses.Remove(pauseKey{registry, credential})
}

// Paused reports whether requests to the registry with this credential must wait.
func (b *Breaker) Paused(now time.Time, registry, credential string) bool {
	until, _ := b.pauses.Get(pauseKey{registry, credential})
	return now.Before(until)
}

// Patience returns the timeout for a request to the registry when the mesh can answer in its place.
func (b *Breaker) Patience(now time.Time, registry string) time.Duration {
	if at, timedOut := b.timedOut.Peek(registry); timedOut && now.Sub(at) < forgetAfter {
		return shortTimeout
	}
	return fullTimeout
}

// MirrorPatience returns the timeout for the registry when the mesh has no answer and the runtime has other
// sources to try. current is the result of Patience: for an unresponsive registry, timeout is cut to a fifth.
func MirrorPatience(current, timeout time.Duration) time.Duration {
	if current == shortTimeout {
		return timeout / 5
	}
	return timeout
}
