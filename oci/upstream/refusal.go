package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	maxErrorBody      = 64 << 10
	errorBodyPatience = time.Second
	maxRetryAfter     = 24 * time.Hour
)

var (
	errorCode = regexp.MustCompile(`^[A-Z_]{1,40}$`)
	urlQuery  = regexp.MustCompile(`(://[^\s?"]*)\?[^\s"]*`)
)

// refusal turns a reply that is not the content into an error, and closes it.
func (s source) refusal(ctx context.Context, r reply, what, notFoundCode string) error {
	defer r.closeSoon()()
	status := fmt.Sprintf("%d %s", r.StatusCode, http.StatusText(r.StatusCode))
	denied := r.StatusCode == http.StatusUnauthorized || r.StatusCode == http.StatusForbidden
	switch {
	case r.StatusCode < 400 || r.StatusCode > 599:
		return s.nonsense("it answers %s for %s", status, what)
	case r.StatusCode == http.StatusProxyAuthRequired:
		return s.nonsense("the proxy wants a login; put one in the URL of HTTP_PROXY")
	case r.foreign && denied:
		return s.nonsense("it redirects to %s, which answers %s for %s", site(r.Request.URL), status, what)
	}
	refusal := oci.Errorf(r.StatusCode, defaultCode(r.StatusCode, notFoundCode), "%s answers %s for %s", s.label, status, what)
	refusal.RetryAfter = parseRetryAfter(r.Header.Get("Retry-After"), time.Now())
	told, ok := errors.AsType[*transport.Error](transport.CheckError(r.Response))
	inOwnWords := ok && len(told.Errors) > 0
	// These statuses withdraw grants, mark images as gone, or keep the cached copy from standing in.
	isVerdict := r.StatusCode < 500 && r.StatusCode != http.StatusTooManyRequests
	if isVerdict && !inOwnWords && mayBePage(r.Header) && !s.isRegistry(ctx) {
		return s.nonsense("a page that is not a registry's answers %s for %s; is a proxy or a login page in the way?", status, what)
	}
	// Only a registry's own words are quoted: storage echoes the signed URL.
	if inOwnWords && !r.foreign {
		if code := string(told.Errors[0].Code); errorCode.MatchString(code) {
			refusal.Code = code
		}
		if words := s.redact(told.Errors[0].Message, r.Request); words != "" {
			refusal.Message += ": " + words
		}
	}
	switch {
	case denied && s.login.Anonymous():
		refusal.Message += " (no login was given; check the name, or add a pull secret)"
	case denied:
		refusal.Message += " (check the name, and that the login is current and may read it)"
	}
	// A token request by POST has the login in its body.
	if denied && s.mirror != nil && r.Request.Header.Get("Authorization") == "" && r.Request.Method != http.MethodPost {
		return loginNotSent{refusal}
	}
	return refusal
}

// loginNotSent is a mirror's denial of a request that carried no login, and so is no verdict on one.
type loginNotSent struct{ refusal *oci.Error }

func (l loginNotSent) Error() string { return l.refusal.Error() }
func (l loginNotSent) Unwrap() error { return l.refusal }

func defaultCode(status int, notFoundCode string) string {
	switch status {
	case http.StatusUnauthorized:
		return "UNAUTHORIZED"
	case http.StatusForbidden:
		return "DENIED"
	case http.StatusNotFound:
		return notFoundCode
	case http.StatusTooManyRequests:
		return "TOOMANYREQUESTS"
	default:
		return "UNKNOWN"
	}
}

// redact makes a registry's words fit for a log, even if it echoes what it was sent.
func (s source) redact(words string, sent *http.Request) string {
	_, authorization, _ := strings.Cut(sent.Header.Get("Authorization"), " ")
	for _, secret := range []string{authorization, basicValue(s.login), s.login.Password, s.login.IdentityToken, sent.URL.RawQuery} {
		if len(secret) > 4 { // shorter ones would only garble ordinary words
			words = strings.ReplaceAll(words, secret, "[hidden]")
		}
	}
	return printable(urlQuery.ReplaceAllString(words, "$1"))
}

func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, fmt.Sprintf("%.300s", text))
}

// nonsense reports an answer that no working registry gives.
func (s source) nonsense(format string, args ...any) error {
	return oci.Errorf(http.StatusBadGateway, "UNAVAILABLE", "%s: %s", s.label, fmt.Sprintf(format, args...))
}

// silence reports that there was no answer.
func (s source) silence(err error) error {
	var cure string
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		cure = " (if its CA is private, add it with --registry-ca)"
	} else if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		cure = " (if it speaks plain HTTP, allow that with --insecure-registry)"
	}
	return fmt.Errorf("%s cannot be reached: %w%s", s.label, err, cure)
}

func parseRetryAfter(value string, now time.Time) time.Duration {
	value = strings.TrimSpace(value)
	if seconds, err := strconv.ParseUint(value, 10, 64); err == nil {
		return time.Duration(min(seconds, uint64(maxRetryAfter/time.Second))) * time.Second
	}
	if at, err := http.ParseTime(value); err == nil {
		return min(max(at.Sub(now), 0), maxRetryAfter)
	}
	return 0
}
