// Package origin asks upstream registries on a caller's behalf, with each login
// that the caller may use, and keeps the breaker informed.
package origin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"runtime"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/kuik-mesh/kuik-mesh/node/internal/access"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/rules/breaker"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/login"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

const rememberedHashes = 1024

// Origin is safe for concurrent use.
type Origin struct {
	*upstream.Client
	keychain *login.Keychain
	metrics  *metrics.Metrics

	pepper  []byte
	hashes  *lru.Cache[string, *slowHash]
	hashing chan struct{}

	mu        sync.Mutex
	breaker   *breaker.Breaker
	standings *lru.Cache[string, Standing]
}

// New wraps a client.
func New(client *upstream.Client, keychain *login.Keychain, m *metrics.Metrics) *Origin {
	hashes, _ := lru.New[string, *slowHash](rememberedHashes) // fails only for a size below 1
	standings, _ := lru.New[string, Standing](maxStandings)
	return &Origin{
		Client: client, keychain: keychain, metrics: m, breaker: breaker.New(), standings: standings,
		pepper: []byte(rand.Text()), hashes: hashes, hashing: make(chan struct{}, max(1, runtime.GOMAXPROCS(0)/2)),
	}
}

// Failure is what became of one login.
type Failure struct {
	Login Login
	Err   error
}

// Answer classifies the failure.
func (f Failure) Answer() access.Answer { return access.Classify(oci.StatusOf(f.Err)) }

// Outcome is what upstream made of a caller's logins.
type Outcome struct {
	// Err is nil when Accepted worked.
	Err      error
	Accepted Login
	Failures []Failure
	// Refusal is what one of the registry's sources has refused, if any has. While Err is an outage,
	// it is only a better explanation for the caller, and changes no record.
	Refusal error
}

// Unanswered is the outcome when upstream was not asked, or has not answered yet.
func Unanswered(logins []Login, err error) Outcome {
	outcome := Outcome{Err: err}
	for _, l := range logins {
		outcome.Failures = append(outcome.Failures, Failure{l, err})
	}
	return outcome
}

// Question is one request to a repository.
type Question struct {
	Repo   ref.Repository
	Logins []Login
	// Optional leaves out the logins that upstream has asked to pause. Set it when no pull would fail for that.
	Optional bool
	// Patience is set for a caller that has other sources. It waits no longer for a silent registry.
	Patience time.Duration
}

// Ask tries the logins in turn, as the kubelet would, until one works.
func Ask[T any](ctx context.Context, o *Origin, q Question, do func(oci.Credential) (T, error)) (T, Outcome) {
	var none T
	var outcome Outcome
	for i, l := range q.Logins {
		if q.Optional && o.paused(q.Repo.Registry, l) {
			outcome.fail(l, oci.Errorf(http.StatusTooManyRequests, "TOOMANYREQUESTS", "%s has asked for a pause; try again later", q.Repo.Registry))
			continue
		}
		credential, err := l.credential(ctx)
		if errors.Is(err, login.ErrNoCredential) && len(q.Logins) > 1 {
			continue
		} else if err != nil {
			outcome.fail(l, fmt.Errorf("%w for %s: %w", ErrOwnLogin, q.Repo.Registry, err))
			continue
		}
		value, err := do(credential)
		// A host's refusal may come out only when the time for a server that hangs is up.
		if ctx.Err() == nil || oci.StatusOf(err) != 0 {
			o.note(q.Repo.Registry, l, err)
		}
		if err == nil {
			outcome.Err, outcome.Accepted = nil, l
			return value, outcome
		}
		// Another login would meet the same silence, or the same veto.
		if status := oci.StatusOf(err); status == 0 || access.Classify(status) == access.Blocked {
			for _, rest := range q.Logins[i:] {
				outcome.fail(rest, err)
			}
			outcome.Err = err
			break
		}
		outcome.fail(l, err)
	}
	if outcome.Err == nil {
		outcome.Err = fmt.Errorf("this peer has no login for %s", q.Repo.Registry)
	}
	return none, outcome
}

// MirrorLogin gives a registry's mirror the peer's own login for it. A caller's credential was meant for another host.
func MirrorLogin(keychain *login.Keychain) func(context.Context, ref.Repository) oci.Credential {
	return func(ctx context.Context, mirror ref.Repository) oci.Credential {
		for _, identity := range keychain.For(mirror) {
			if credential, err := identity.Credential(ctx); err == nil {
				return credential
			}
		}
		return oci.Credential{}
	}
}

func (o *Outcome) fail(l Login, err error) {
	if o.Failures = append(o.Failures, Failure{l, err}); o.Err == nil {
		o.Err = err
	}
}

func (o *Origin) note(registry string, l Login, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	status, result := oci.StatusOf(err), "ok"
	if err != nil {
		result = [...]string{access.Outage: "outage", access.Missing: "missing", access.Refused: "refused", access.Blocked: "blocked"}[access.Classify(status)]
	}
	o.metrics.UpstreamAnswers.WithLabelValues(result).Inc()
	if err == nil || access.Classify(status) != access.Outage {
		o.stand(registry, status, "")
		o.breaker.Answered(registry)
		o.breaker.Resume(registry, l.key)
		return
	}
	if status != 0 {
		o.breaker.Answered(registry) // it is no longer silent
	}
	o.stand(registry, status, err.Error())
	o.breaker.Failed(time.Now(), registry)
	if refusal, ok := errors.AsType[*oci.Error](err); ok && (status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable && refusal.RetryAfter > 0) {
		o.breaker.Pause(time.Now(), registry, l.key, refusal.RetryAfter)
	}
}

func (o *Origin) paused(registry string, l Login) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.breaker.Paused(time.Now(), registry, l.key)
}

// Patience is how long a pull that the mesh can answer waits for the registry.
func (o *Origin) Patience(registry string) time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.breaker.Patience(time.Now(), registry)
}

// Silent notes that the registry has outlasted that patience.
func (o *Origin) Silent(registry string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.stand(registry, 0, "it does not answer")
	o.breaker.Silent(time.Now(), registry)
}
