package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"
)

const maxRedirects = 10

var errSilent = errors.New("timed out")

// origin is what has been learned about one registry host.
type origin struct {
	host      string
	insecure  bool // may use plain HTTP
	plainOnly bool // a mirror whose URL says http
	// These are set for one of the node's Hosts. root ends with a slash.
	root    string
	header  http.Header
	network *network

	scheme    atomic.Pointer[string]    // that last worked
	challenge atomic.Pointer[challenge] // that it last gave
	pinged    atomic.Bool
	rateLimit atomic.Pointer[heardLimit]
}

// query is one request to a registry, before scheme and authorization are chosen.
type query struct {
	method string
	target url.URL // path and query only
	accept string
	span   string // the Range header
}

// reply is the response at the end of any redirects.
type reply struct {
	*http.Response
	// foreign is set when another host gave it, so that it is no verdict on the login.
	foreign bool
}

// discard reads a little, so that the connection can be used again.
func (r reply) discard() {
	defer r.closeSoon()()
	_, _ = io.CopyN(io.Discard, r.Body, maxErrorBody)
}

// closeSoon keeps a body that hardly matters from holding up the answer. The
// function that it returns closes the body at once.
func (r reply) closeSoon() (closeNow func()) {
	body := r.Body
	timer := time.AfterFunc(errorBodyPatience, func() { body.Close() })
	return func() {
		timer.Stop()
		body.Close()
	}
}

// send follows redirects by itself, because net/http would pass authorization
// on to subdomains and other ports, and would quote signed URLs in its errors.
func (s source) send(ctx context.Context, q query, authorization string) (reply, error) {
	response, err := s.firstHop(ctx, q, authorization) //nolint:bodyclose // the reply owns it
	if err != nil {
		return reply{}, s.silence(err)
	}
	s.origin.noteRateLimit(response.Header, s.login.Username, time.Now())
	home := response.Request.URL
	current := reply{Response: response}
	for hops := 0; isRedirect(current.StatusCode); hops++ {
		current.discard()
		next, err := current.Location()
		switch {
		case err != nil:
			return reply{}, s.nonsense("it redirects without a valid Location")
		case hops == maxRedirects:
			return reply{}, s.nonsense("it redirects more than %d times", maxRedirects)
		case !s.mayVisit(next):
			return reply{}, s.nonsense("it redirects to %s, which is not HTTPS; allow that host with --insecure-registry", site(next))
		}
		// Once away, always away: storage must not steer the login to a path of its choice.
		if current.foreign = current.foreign || !sameSite(home, next); current.foreign {
			authorization = ""
		}
		if current.Response, err = s.hop(ctx, q, next, authorization); err != nil { //nolint:bodyclose // the reply owns it
			return reply{}, s.silence(fmt.Errorf("following its redirect to %s: %w", site(next), err))
		}
	}
	return current, nil
}

func isRedirect(status int) bool {
	switch status {
	case http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		return true
	}
	return false
}

// mayVisit allows plain HTTP only from or to a host for which the operator did.
func (s source) mayVisit(u *url.URL) bool {
	plainAllowed := s.origin.insecure || s.origin.plainOnly || s.client.network.insecure.has(withPort(u.Host, "http"))
	return u.Host != "" && (u.Scheme == "https" || (u.Scheme == "http" && plainAllowed))
}

func sameSite(from, to *url.URL) bool {
	sameHost := withPort(from.Host, to.Scheme) == withPort(to.Host, to.Scheme)
	return sameHost && (from.Scheme == to.Scheme || to.Scheme == "https")
}

// site is the part of a URL that is safe to show.
func site(u *url.URL) string { return printable(u.Scheme + "://" + u.Host) }

// firstHop finds out which scheme an insecure registry speaks, preferring TLS,
// and keeps to it until the registry shows that it has changed.
func (s source) firstHop(ctx context.Context, q query, authorization string) (*http.Response, error) {
	try := func(scheme string) (*http.Response, error) {
		target := q.target
		target.Scheme, target.Host = scheme, s.origin.host
		return s.hop(ctx, q, &target, authorization)
	}
	switch {
	case s.origin.plainOnly:
		return try("http")
	case !s.origin.insecure:
		return try("https")
	}
	known := s.origin.scheme.Load()
	first, second := "https", "http"
	if known != nil && *known == "http" {
		first, second = second, first
	}
	// TLS servers answer plain HTTP with 400.
	understood := func(scheme string, response *http.Response, err error) bool {
		return err == nil && (scheme == "https" || response.StatusCode != http.StatusBadRequest)
	}
	response, err := try(first)
	if understood(first, response, err) {
		s.origin.scheme.Store(&first)
		return response, nil
	}
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	if ctx.Err() != nil || errors.Is(err, errSilent) || (known != nil && err != nil && !notTLS) {
		return response, err
	}
	other, otherErr := try(second)
	if understood(second, other, otherErr) {
		s.origin.scheme.Store(&second)
	} else if !notTLS {
		if otherErr == nil {
			other.Body.Close()
		}
		return response, err
	}
	if err == nil {
		response.Body.Close()
	}
	return other, otherErr
}

// hop sends one request. Neither its headers nor its body can keep it waiting for ever.
func (s source) hop(ctx context.Context, q query, target *url.URL, authorization string) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	request := (&http.Request{Method: q.method, URL: target, Header: http.Header{"Accept-Encoding": {"identity"}}}).WithContext(ctx)
	for name, value := range map[string]string{"Accept": q.accept, "Range": q.span, "Authorization": authorization} {
		if value != "" {
			request.Header.Set(name, value)
		}
	}
	watchdog := time.AfterFunc(s.client.timeouts.header, func() { cancel(errSilent) })
	response, err := s.roundTrip(request)
	watchdog.Stop()
	if err != nil {
		cancel(nil)
		return nil, err
	}
	limits := s.client.timeouts
	body := &watchedBody{body: response.Body, watchdog: watchdog, stall: limits.stall, laterStall: limits.stall, cancel: cancel}
	if s.mirror != nil {
		body.laterStall = min(limits.stall, limits.mirrorStall)
	}
	response.Body = body
	return response, nil
}

// watchedBody counts only the time spent inside Read, so that a slow reader is
// not taken for a stalled registry.
type watchedBody struct {
	body     io.ReadCloser
	watchdog *time.Timer
	stall    time.Duration
	// laterStall replaces stall after the first byte, for which a caching mirror may itself have to wait.
	laterStall time.Duration
	cancel     context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.watchdog.Reset(b.stall)
	b.stall = b.laterStall
	defer b.watchdog.Stop()
	return b.body.Read(p)
}

func (b *watchedBody) Close() error {
	b.cancel(nil)
	return b.body.Close()
}
