package pull

import (
	"net/http"
	"strings"
	"time"
)

// Request says who asked the pull endpoint for a manifest, and when.
type Request struct {
	UserAgent string
	At        time.Time
}

// Observe wraps the pull endpoint, so that LastRequest can tell who uses it.
func (b *Backend) Observe(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "/manifests/") {
			b.lastRequest.Store(&Request{UserAgent: r.UserAgent(), At: time.Now()})
		}
		next.ServeHTTP(w, r)
	})
}

// LastRequest returns the last request for a manifest, or nil. It is the only proof that a runtime can use this peer.
func (b *Backend) LastRequest() *Request { return b.lastRequest.Load() }
