package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	retryPause = 500 * time.Millisecond
	// On a link that drops, a silent connection is more likely lost than slow, and a new one costs little.
	droppingSilence = 8 * time.Second
)

// use is what a question is for, since the node may trust a host with only one of tags and content.
type use uint8

const (
	forContent use = iota
	forTags
	// forDownload is content whose answer holds an open body.
	forDownload
)

// request is what the choice and order of sources depend on.
type request struct {
	repo    ref.Repository
	login   oci.Credential
	purpose use
	// passedOver are the mirrors that have failed this download, in the order in which they did.
	passedOver []*mirror
	// resuming is set when a source has already served this login, so that a host's refusal is no news.
	resuming bool
}

// question asks one source.
type question[T any] func(context.Context, source) (T, error)

// ask puts a question, and repeats it for as long as the link may be down.
func ask[T any](ctx context.Context, c *Client, r request, put question[T]) (T, error) {
	var none T
	if err := c.Allows(r.repo.Registry); err != nil {
		return none, err
	}
	for deadline := time.Now().Add(c.retry); ; {
		answer, failed := askOnce(ctx, c, r, put)
		if failed == nil {
			return answer, nil
		}
		if !linkDown(failed.registry) || time.Until(deadline) < retryPause {
			return none, failed.verdict()
		}
		select {
		case <-time.After(retryPause):
		case <-failed.abandoned(ctx):
			return none, failed.verdict()
		case <-ctx.Done():
			return none, failed.verdict()
		}
	}
}

// attempt is one source's part in a question.
type attempt[T any] struct {
	via    *mirror // nil for the registry
	cancel context.CancelFunc
	ended  bool

	// These are set before the attempt is sent back.
	asCaller bool // the source was offered the caller's login, or like the caller none
	answer   T
	err      error
}

// askOnce puts a question to the registry's mirrors and to the registry in turn, until one answers it. A source that
// is slow goes on while the next is asked: cutting it off would lose the only way out of a closed network.
func askOnce[T any](ctx context.Context, c *Client, r request, put question[T]) (T, *failures) {
	var none T
	route := c.route(r, time.Now())
	ended := make(chan *attempt[T], len(route))
	var attempts []*attempt[T]
	var winner *attempt[T]
	var running sync.WaitGroup
	defer func() {
		for _, a := range attempts {
			if a != winner || r.purpose != forDownload { // a download's own context ends its body
				a.cancel()
			}
		}
		running.Wait()
	}()
	start := func(via *mirror) {
		ctx, cancel := context.WithCancel(ctx)
		a := &attempt[T]{via: via, cancel: cancel}
		attempts = append(attempts, a)
		running.Go(func() {
			s := c.sourceVia(ctx, via, r)
			a.asCaller = s.login == r.login
			a.answer, a.err = put(ctx, s)
			ended <- a
		})
	}

	failed := &failures{}
	for waiting := 0; ; {
		var slow <-chan time.Time
		if len(attempts) < len(route) && ctx.Err() == nil {
			start(route[len(attempts)])
			waiting++
			slow = time.After(c.timeouts.nextSource)
		}
		if waiting == 0 {
			failed.registry = cmp.Or(failed.registry, fmt.Errorf("%s: %w", r.repo, context.Cause(ctx)))
			return none, failed
		}
		select {
		case <-slow:
		case <-failed.abandoned(ctx):
			failed.registry = cmp.Or(failed.registry, fmt.Errorf("%s does not answer", r.repo))
			return none, failed
		case a := <-ended:
			waiting--
			a.ended = true
			if a.via != nil {
				a.via.note(ctx, a.err, time.Now())
			}
			if a.err == nil {
				winner = a
				noteOvertaken(ctx, attempts, winner)
				return a.answer, nil
			}
			failed.add(ctx, r, a.via, a.asCaller, a.err)
		}
	}
}

// noteOvertaken counts a mirror as silent when a source that was asked later has answered first.
func noteOvertaken[T any](ctx context.Context, attempts []*attempt[T], winner *attempt[T]) {
	for _, a := range attempts {
		if a == winner {
			return
		}
		if a.via != nil && !a.ended {
			a.via.note(ctx, errSilent, time.Now())
		}
	}
}

// failures are the answers to a question that no source has served.
type failures struct {
	registry error
	mirrors  []error
	// hostRefusal is the weightiest refusal from the node's hosts that counts if the registry has no answer.
	hostRefusal error
}

func (f *failures) add(ctx context.Context, r request, via *mirror, asCaller bool, err error) {
	if via == nil {
		f.registry = err
		watchOf(ctx).note(err)
		return
	}
	f.mirrors = append(f.mirrors, err)
	if !via.ofNode || !asCaller || r.resuming {
		return
	}
	if _, unsent := errors.AsType[loginNotSent](err); unsent && !r.login.Anonymous() {
		return
	}
	watchOf(ctx).note(err)
	// That a mirror wants a login, or lacks an image, says nothing about who may read it at the registry, or whether it is there.
	if r.login.Anonymous() && weight(err) != weightLimited {
		return
	}
	if weight(err) > weight(f.hostRefusal) {
		f.hostRefusal = err
	}
}

// abandoned is closed when the caller prefers the refusal in hand to waiting for the other sources.
func (f *failures) abandoned(ctx context.Context) <-chan struct{} {
	if watch := watchOf(ctx); watch != nil && weight(f.hostRefusal)+weight(f.registry) > 0 {
		return watch.settled
	}
	return nil
}

// verdict is the registry's answer, or a host's refusal if the registry is silent or broken. It quotes the others.
func (f *failures) verdict() error {
	verdict := f.registry
	if status := oci.StatusOf(verdict); f.hostRefusal != nil && (status == 0 || status >= 500) {
		verdict = f.hostRefusal
	}
	var notes []string
	for _, err := range append([]error{f.registry}, f.mirrors...) {
		if !errors.Is(verdict, err) {
			notes = append(notes, err.Error())
		}
	}
	if len(notes) == 0 {
		return verdict
	}
	if refusal, ok := errors.AsType[*oci.Error](verdict); ok {
		noted := *refusal
		noted.Message += "; " + strings.Join(notes, "; ")
		return &noted
	}
	return fmt.Errorf("%w; %s", verdict, strings.Join(notes, "; "))
}

// linkDown tells what waiting may cure from what it cannot: a refusal, or a certificate that is not trusted.
func linkDown(err error) bool {
	if err == nil || oci.StatusOf(err) != 0 || stageOf(err) == AtCertificate {
		return false
	}
	if status, refused := errors.AsType[proxyRefusal](err); refused {
		return status >= 500
	}
	_, failed := errors.AsType[net.Error](err)
	return failed || errors.Is(err, errSilent) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}
