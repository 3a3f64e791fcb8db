package pull

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/access"
	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/rules/breaker"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/upstream"
)

const (
	// inquiryTimeout stays under the 30 s that containerd waits for headers.
	inquiryTimeout = 28 * time.Second
	// bodyPatience is how long a pull that the mesh can answer waits for a manifest that upstream has named.
	bodyPatience = 8 * time.Second
	// overrulePatience is how much longer a silent source has to overrule another's refusal, when the mesh has the image.
	overrulePatience = 3 * time.Second
	maxInquiries     = 2048
)

// inquiry is a question to upstream. It outlives a caller that has stopped waiting,
// so that a slow registry still updates the records and closes the breaker.
type inquiry[T any] struct {
	// heard is called when upstream has shown that it is there.
	heard func()
	// answer hands over the result. The work may go on afterwards.
	answer func(T, origin.Outcome)
}

// standIn is the mesh's side of an inquiry.
type standIn struct {
	// search looks further afield for records.
	search func()
	// has reports whether the mesh could answer, given what became of the caller's logins.
	has func(origin.Outcome) bool
}

// inquire runs ask, and waits for it for as long as the mesh has no answer of its own. For a
// question that is not optional, it searches for one when the patience has run out.
func inquire[T any](ctx context.Context, p *Puller, q origin.Question, mesh standIn, ask func(context.Context, inquiry[T])) (T, origin.Outcome) {
	type result struct {
		value   T
		outcome origin.Outcome
	}
	var none T
	results, heard := make(chan result, 1), make(chan struct{})
	watch := upstream.NewRefusalWatch()
	err := p.detach(func(ctx context.Context) {
		answer := func(value T, outcome origin.Outcome) { results <- result{value, outcome} }
		ask(watch.Attach(ctx), inquiry[T]{sync.OnceFunc(func() { close(heard) }), answer})
	})
	if err != nil {
		return none, origin.Unanswered(q.Logins, err)
	}
	patience := p.Origin.Patience(q.Repo.Registry)
	impatient := time.After(patience)
	var leaving <-chan time.Time
	if q.Patience > 0 {
		leaving = time.After(breaker.MirrorPatience(patience, q.Patience))
	}
	awaitedVerdict := false
	for answering := heard; ; {
		select {
		case r := <-results:
			if !isClosed(heard) {
				r.outcome.Refusal = watch.Refusal()
			}
			return r.value, r.outcome
		case <-answering:
			answering, leaving, impatient = nil, nil, time.After(bodyPatience)
		case <-leaving:
			if len(results) == 0 {
				p.Origin.Silent(q.Repo.Registry)
				outcome, _ := outcomeSoFar(q, mesh, watch)
				return none, outcome
			}
		case <-impatient:
			if !q.Optional {
				mesh.search()
			}
			if !q.Optional && !mesh.has(inOutage(q.Logins)) || len(results) > 0 {
				continue
			}
			if answering == nil {
				return none, silence(q)
			}
			outcome, denied := outcomeSoFar(q, mesh, watch)
			if denied && !awaitedVerdict {
				awaitedVerdict, impatient = true, time.After(bodyPatience)
				continue
			}
			p.Origin.Silent(q.Repo.Registry)
			return none, outcome
		case <-ctx.Done():
			return none, origin.Unanswered(q.Logins, context.Cause(ctx))
		}
	}
}

// outcomeSoFar is the outcome for a pull whose patience has run out. denied is set when a source has refused the login, and
// the mesh could answer but for that. Then, and after a 429, the sources that are still silent get only a little longer,
// so that the grant is withdrawn or the pause begins.
func outcomeSoFar(q origin.Question, mesh standIn, watch *upstream.RefusalWatch) (_ origin.Outcome, denied bool) {
	refusal := watch.Refusal()
	status := oci.StatusOf(refusal)
	refused := origin.Unanswered(q.Logins, refusal)
	denied = access.Classify(status) == access.Refused && mesh.has(inOutage(q.Logins)) && !mesh.has(refused)
	if denied || status == http.StatusTooManyRequests {
		time.AfterFunc(overrulePatience, watch.Settle)
	}
	if denied {
		return refused, true
	}
	outcome := silence(q)
	outcome.Refusal = refusal
	return outcome, false
}

func silence(q origin.Question) origin.Outcome {
	return origin.Unanswered(q.Logins, fmt.Errorf("%s does not answer", q.Repo.Registry))
}

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

func (p *Puller) detach(work func(context.Context)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return fetch.ErrStopped
	}
	if p.inquiries >= maxInquiries {
		return oci.Errorf(http.StatusServiceUnavailable, "UNAVAILABLE",
			"%d questions to registries are waiting, which is this peer's limit; try again", maxInquiries)
	}
	p.inquiries++
	p.workers.Go(func() {
		ctx, cancel := context.WithTimeout(p.ctx, inquiryTimeout)
		defer cancel()
		work(ctx)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.inquiries--
	})
	return nil
}
