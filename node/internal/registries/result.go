package registries

import (
	"cmp"
	"net/http"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// Kind is what a failed request means.
type Kind uint8

// The kinds of failure.
const (
	// Outage is no response, 5xx, 408 or 429. It says nothing about the image or the caller.
	Outage Kind = iota
	// NotFound is 404: the image was deleted, or is hidden from this caller.
	NotFound
	// Rejected is 401 or 403, which some registries also send for a deleted repository.
	Rejected
	// Blocked is any other 4xx, such as a registry's policy against the image.
	Blocked
)

// KindOf classifies an error by its HTTP status.
func KindOf(err error) Kind {
	switch status := oci.StatusOf(err); {
	case status == http.StatusNotFound:
		return NotFound
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		return Rejected
	case status >= 400 && status < 500 && status != http.StatusRequestTimeout && status != http.StatusTooManyRequests:
		return Blocked
	default:
		return Outage
	}
}

// Failure is the error that one credential got.
type Failure struct {
	Credential Credential
	Err        error
}

// Kind classifies the failure.
func (f Failure) Kind() Kind { return KindOf(f.Err) }

// Result is how upstream responded to each of a request's credentials.
type Result struct {
	// Err is nil if Accepted worked.
	Err      error
	Accepted Credential
	// Shared is set if upstream accepted it in another caller's request.
	Shared   bool
	Failures []Failure
	// MirrorRefusal is a refusal by one of the registry's mirrors, if there was one. While Err is
	// an outage, it only gives the caller a better explanation, and changes no record.
	MirrorRefusal error
}

// Failed returns the result in which every credential got the same error.
func Failed(credentials []Credential, err error) Result {
	result := Result{Err: err}
	for _, credential := range credentials {
		result.Failures = append(result.Failures, Failure{credential, err})
	}
	return result
}

// InOutage returns the result that the credentials would get if upstream were down.
func InOutage(credentials []Credential) Result { return Failed(credentials, http.ErrHandlerTimeout) }

// Blocked reports whether upstream refuses the image to everybody.
func (r Result) Blocked() bool { return KindOf(r.Err) == Blocked }

// addFailure keeps the first error as the result's.
func (r *Result) addFailure(credential Credential, err error) {
	r.Failures = append(r.Failures, Failure{credential, err})
	r.Err = cmp.Or(r.Err, err)
}
