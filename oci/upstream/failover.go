package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	retryPause = 500 * time.Millisecond
	// unreliableLinkTimeout replaces the header and stall timeouts when Config.Retry is set. On such a link a connection
	// that sends nothing is more likely lost than slow, and a new one is cheap.
	unreliableLinkTimeout = 8 * time.Second
)

// purpose says what an operation reads. The node may trust a host only to resolve tags, or only to serve content.
type purpose uint8

const (
	forContent purpose = iota
	forTags
	// forDownload is like forContent, but the result holds an open response body.
	forDownload
)

// operation describes one call of the Client. It decides which hosts are tried, and in which order.
type operation struct {
	repo       ref.Repository
	credential oci.Credential
	purpose    purpose
	// failedMirrors are the mirrors that have failed during this download, in the order in which they failed.
	failedMirrors []*mirror
	// resuming is set when a host has already accepted this credential for the download. A refusal by one of the node's
	// Hosts is then ignored.
	resuming bool
	// source is set when the operation continues a download in ranges.
	source *source
	// extra is Range.Extra.
	extra bool
}

// hostFunc performs an operation against one host.
type hostFunc[T any] func(context.Context, repoClient) (T, error)

// tryHostsWithRetry calls tryHostsWhileLinkDown, and repeats that a few times after an overload that this client may
// have caused.
func tryHostsWithRetry[T any](ctx context.Context, c *Client, op operation, try hostFunc[T]) (T, error) {
	for retries := 0; ; retries++ {
		result, err := tryHostsWhileLinkDown(ctx, c, op, try)
		pause, repeat := c.pauseAfterOverload(op, err)
		if !repeat || retries == maxResumes {
			return result, err
		}
		select {
		case <-time.After(max(pause, c.timeouts.backoff<<retries)):
		case <-ctx.Done():
			return result, err
		}
	}
}

// tryHostsWhileLinkDown calls tryHosts, and repeats that for up to Config.Retry while the link seems to be down.
func tryHostsWhileLinkDown[T any](ctx context.Context, c *Client, op operation, try hostFunc[T]) (T, error) {
	var none T
	if err := c.Allows(op.repo.Registry); err != nil {
		return none, err
	}
	// Cancelling retryCtx ends the retries, but not an attempt that is running.
	retryCtx, stopRetrying := context.WithCancel(ctx)
	defer stopRetrying()
	unwatch := func() bool { return false }
	defer func() { unwatch() }()

	var failed *failures
	once := func() (result T, err error) {
		unwatch()
		result, failed = tryHosts(ctx, c, op, try)
		if failed == nil {
			return result, nil
		}
		if c.retry <= 0 || op.extra || !linkDown(failed.registry) {
			return none, backoff.Permanent(failed.registry)
		}
		unwatch = context.AfterFunc(failed.abandoned(ctx), stopRetrying)
		return none, failed.registry
	}
	pauses := backoff.NewConstantBackOff(retryPause)
	result, err := backoff.Retry(retryCtx, once, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(c.retry))
	if err != nil {
		return none, failed.combined()
	}
	return result, nil
}

// attempt is an operation's run against one host.
type attempt[T any] struct {
	via    *mirror // nil for the registry
	cancel context.CancelFunc

	// These fields are set before the attempt is sent on the channel of ended attempts.
	asCaller bool // the host was offered the same credential as the caller has, which may be none
	result   T
	err      error
}

// tryHosts tries the registry's mirrors and the registry in turn, until one succeeds. A slow attempt keeps running while
// the next host is tried, because in a closed network the slow host may be the only one that can be reached.
func tryHosts[T any](ctx context.Context, c *Client, op operation, try hostFunc[T]) (T, *failures) {
	var none T
	route := c.route(op, time.Now())
	ended := make(chan *attempt[T], len(route))
	var pending []*attempt[T] // in the order in which they started
	var running sync.WaitGroup
	defer func() {
		for _, a := range pending {
			a.cancel()
		}
		running.Wait()
	}()
	start := func(via *mirror) {
		ctx, cancel := context.WithCancel(ctx)
		a := &attempt[T]{via: via, cancel: cancel}
		pending = append(pending, a)
		running.Go(func() {
			rc := c.repoClientFor(ctx, via, op)
			rc.source = op.source
			a.asCaller = rc.credential == op.credential
			a.result, a.err = try(ctx, rc)
			ended <- a
		})
	}

	failed := &failures{}
	for {
		var slow <-chan time.Time
		if len(route) > 0 && ctx.Err() == nil {
			start(route[0])
			route = route[1:]
			slow = time.After(c.timeouts.nextHost)
		}
		if len(pending) == 0 {
			if failed.registry == nil && op.extra && len(failed.mirrors) > 0 { // it went to one mirror only
				failed.registry = failed.mirrors[0]
			}
			failed.registry = cmp.Or(failed.registry, fmt.Errorf("%s: %w", op.repo, context.Cause(ctx)))
			return none, failed
		}
		select {
		case <-slow:
		case <-failed.abandoned(ctx).Done():
			failed.registry = cmp.Or(failed.registry, fmt.Errorf("%s does not answer", op.repo))
			return none, failed
		case a := <-ended:
			c.recordAttempt(ctx, op, a.via, a.err)
			if a.err != nil || op.purpose != forDownload { // the download's context closes the winner's body
				a.cancel()
			}
			position := slices.Index(pending, a)
			pending = slices.Delete(pending, position, position+1)
			if a.err == nil {
				// The mirrors that were tried earlier and have not yet responded count as unresponsive.
				for _, overtaken := range pending[:position] {
					c.recordAttempt(ctx, op, overtaken.via, errTimeout)
				}
				return a.result, nil
			}
			failed.add(ctx, op, a.via, a.asCaller, a.err)
		}
	}
}

// recordAttempt lets a host's response influence other operations.
func (c *Client) recordAttempt(ctx context.Context, op operation, via *mirror, err error) {
	if op.extra {
		return
	}
	via.recordResult(ctx, err)
	if overloaded(err) {
		c.extraRequestsTo(op.repo.Registry).yield()
	}
}

// failures collects the errors of an operation that has succeeded on no host.
type failures struct {
	registry error
	mirrors  []error
	// hostRefusal is the refusal of highest precedence from the node's Hosts. It is returned if the registry does not
	// respond, or fails.
	hostRefusal error
}

func (f *failures) add(ctx context.Context, op operation, via *mirror, asCaller bool, err error) {
	if via == nil {
		f.registry = err
		watchOf(ctx).record(err)
		return
	}
	f.mirrors = append(f.mirrors, err)
	if !via.fromNode || !asCaller || op.resuming {
		return
	}
	if _, unsent := errors.AsType[credentialNotSentError](err); unsent && !op.credential.Anonymous() {
		return
	}
	watchOf(ctx).record(err)
	// A mirror may require a credential, or lack an image, that the registry does not. So for an anonymous caller only
	// its rate limit counts.
	if op.credential.Anonymous() && precedence(err) != precedenceRateLimited {
		return
	}
	if precedence(err) > precedence(f.hostRefusal) {
		f.hostRefusal = err
	}
}

// abandoned returns a context that is done when the caller prefers the refusal already received to waiting for the other
// hosts.
func (f *failures) abandoned(ctx context.Context) context.Context {
	if watch := watchOf(ctx); watch != nil && precedence(f.hostRefusal)+precedence(f.registry) > 0 {
		return watch.settled
	}
	return context.Background()
}

// combined returns the registry's error, or hostRefusal if the registry did not respond or responded with 5xx. The
// messages of the other errors are appended.
func (f *failures) combined() error {
	chosen := f.registry
	if status := oci.StatusOf(chosen); f.hostRefusal != nil && (status == 0 || status >= 500) {
		chosen = f.hostRefusal
	}
	var notes []string
	for _, err := range append([]error{f.registry}, f.mirrors...) {
		if !errors.Is(chosen, err) {
			notes = append(notes, err.Error())
		}
	}
	if len(notes) == 0 {
		return chosen
	}
	if refusal, ok := errors.AsType[*oci.Error](chosen); ok {
		noted := *refusal
		noted.Message += "; " + strings.Join(notes, "; ")
		return &noted
	}
	return fmt.Errorf("%w; %s", chosen, strings.Join(notes, "; "))
}

// linkDown reports whether err is a network failure that may end by itself. A refusal or an untrusted certificate is
// not.
func linkDown(err error) bool {
	if err == nil || oci.StatusOf(err) != 0 || stageOf(err) == AtCertificate {
		return false
	}
	if status, refused := errors.AsType[proxyRefusal](err); refused {
		return status >= 500
	}
	_, failed := errors.AsType[net.Error](err)
	return failed || errors.Is(err, errTimeout) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}
