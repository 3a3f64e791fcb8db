package statusport_test

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/internal/requestauth"
	"github.com/kuik-mesh/kuik-mesh/node/internal/statusport"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

type secrets struct{ ring secret.Ring }

func (s secrets) Ring() secret.Ring { return s.ring }

func ringOf(t *testing.T, letter string) secret.Ring {
	t.Helper()
	ring, err := secret.Parse([]byte(strings.Repeat(letter, 32)))
	require.NoError(t, err)
	return ring
}

// port has the secret "x", a route that reads and two that write.
type port struct {
	t      *testing.T
	router *statusport.Router
	writes int
}

func newPort(t *testing.T) *port {
	t.Helper()
	p := &port{t: t, router: statusport.NewRouter(secrets{ringOf(t, "x")})}
	statusport.Get(p.router, "/read", func(context.Context) (string, error) { return "ok", nil })
	for _, path := range []string{"/write", "/other"} {
		statusport.Post(p.router, path, func(context.Context, struct{}) (string, error) {
			p.writes++
			return "ok", nil
		})
	}
	return p
}

func (p *port) serve(request *http.Request, from string) *httptest.ResponseRecorder {
	request.RemoteAddr = from
	response := httptest.NewRecorder()
	p.router.Mux.ServeHTTP(response, request)
	return response
}

func (p *port) nonce() string {
	request := httptest.NewRequestWithContext(p.t.Context(), http.MethodGet, "http://localhost"+requestauth.NoncePath, nil)
	response := p.serve(request, loopback)
	var issued requestauth.Nonce
	require.NoError(p.t, json.Unmarshal(response.Body.Bytes(), &issued))
	return issued.Nonce
}

func (p *port) write(nonce string, body []byte) int {
	request := httptest.NewRequestWithContext(p.t.Context(), http.MethodPost, "http://localhost/write", bytes.NewReader(body))
	request.Header.Set(requestauth.NonceHeader, nonce)
	return p.serve(request, loopback).Code
}

const (
	loopback = "127.0.0.1:40000"
	remote   = "192.0.2.1:40000"
)

func TestReadingNeedsTheTokenUnlessBothTheCallerAndTheHostHeaderAreLocal(t *testing.T) {
	p := newPort(t)
	for _, test := range []struct {
		from, host, token string
		status            int
	}{
		{loopback, "localhost:7438", "", http.StatusOK},
		{"[::1]:40000", "[::1]:7438", "", http.StatusOK},
		{loopback, "page.example:7438", "", http.StatusUnauthorized},
		{remote, "localhost:7438", "", http.StatusUnauthorized},
		{remote, "peer.example", requestauth.Token(ringOf(t, "y")), http.StatusUnauthorized},
		{remote, "peer.example", requestauth.Token(ringOf(t, "x")), http.StatusOK},
	} {
		request := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+test.host+"/read", nil)
		request.Header.Set("Authorization", "Bearer "+test.token)
		assert.Equal(t, test.status, p.serve(request, test.from).Code, test)
	}
}

func TestANonceIsGoodForOneRequestWithinAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPort(t)
		write := func(nonce string) int {
			return p.write(nonce, requestauth.Encrypt(ringOf(t, "x"), "/write", nonce, []byte("{}")))
		}
		used := p.nonce()
		expired := p.nonce()
		time.Sleep(59 * time.Second)
		assert.Equal(t, http.StatusOK, write(used))
		assert.Equal(t, http.StatusForbidden, write(used))
		assert.Equal(t, http.StatusForbidden, write("never issued"))
		time.Sleep(2 * time.Second)
		assert.Equal(t, http.StatusForbidden, write(expired))
		assert.Equal(t, 1, p.writes)
	})
}

func TestEvenALocalWriteMustBeJSONEncryptedWithTheSecretForItsRoute(t *testing.T) {
	p := newPort(t)
	write := func(letter, path, body string) int {
		nonce := p.nonce()
		return p.write(nonce, requestauth.Encrypt(ringOf(t, letter), path, nonce, []byte(body)))
	}
	assert.Equal(t, http.StatusForbidden, p.write(p.nonce(), []byte("{}")))
	assert.Equal(t, http.StatusForbidden, write("y", "/write", "{}"))
	assert.Equal(t, http.StatusForbidden, write("x", "/other", "{}"))
	assert.Equal(t, http.StatusBadRequest, write("x", "/write", "not JSON"))
	assert.Equal(t, http.StatusRequestEntityTooLarge, p.write(p.nonce(), make([]byte, statusport.MaxRequestSize+1)))
	assert.Zero(t, p.writes)
}

func TestOfARegistrysStatusesOnly404IsPassedOn(t *testing.T) {
	for upstreamStatus, want := range map[int]int{404: 404, 401: 502, 403: 502, 429: 502, 500: 502} {
		response := httptest.NewRecorder()
		statusport.WriteError(response, oci.Errorf(upstreamStatus, "UNKNOWN", "failed"))
		assert.Equal(t, want, response.Code, upstreamStatus)
	}
}
