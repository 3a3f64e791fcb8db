package testregistry

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
)

// Front is a registry under another address, where a test can answer some requests itself, as a proxy or a gateway would.
type Front struct {
	server *httptest.Server
	rule   atomic.Pointer[rule]
}

type rule struct {
	match   string
	handler http.HandlerFunc
}

// NewFront serves on 127.0.0.1 until Close.
func NewFront(behind *Registry) *Front {
	f := &Front{}
	f.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if r := f.rule.Load(); r != nil && strings.Contains(req.Method+" "+req.URL.Path, r.match) {
			r.handler(w, req)
			return
		}
		behind.serve(w, req)
	}))
	return f
}

// Intercept gives handler the requests whose "METHOD /path" contains match. It replaces the earlier rule.
func (f *Front) Intercept(match string, handler http.HandlerFunc) {
	f.rule.Store(&rule{match, handler})
}

// Restore removes the rule.
func (f *Front) Restore() { f.rule.Store(nil) }

// Address is the front's HOST:PORT.
func (f *Front) Address() string { return f.server.Listener.Addr().String() }

// Prefix is how a rewritten name spells that address.
func (f *Front) Prefix() string { return strings.Replace(f.Address(), ":", "__", 1) }

// Close cuts the connections, and refuses new ones.
func (f *Front) Close() {
	_ = f.server.Listener.Close() // first, so that no request can begin and keep the server waiting
	f.server.CloseClientConnections()
	f.server.Close()
}
