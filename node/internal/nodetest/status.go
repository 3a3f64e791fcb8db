package nodetest

import (
	"bytes"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/internal/requestauth"
)

// Get sends a request from loopback to a status port. It returns the status, and the reply if that is 200.
func Get[Reply any](t *testing.T, port http.Handler, path string) (Reply, int) {
	t.Helper()
	return exchange[Reply](t, port, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "http://localhost"+path, nil))
}

// Post is Get for a request that is encrypted with the mesh secret.
func Post[Reply, Request any](t *testing.T, port http.Handler, path string, request Request) (Reply, int) {
	t.Helper()
	issued, _ := Get[requestauth.Nonce](t, port, requestauth.NoncePath)
	body, err := json.Marshal(request)
	require.NoError(t, err)
	encrypted := bytes.NewReader(requestauth.Encrypt(Ring(t), path, issued.Nonce, body))
	post := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "http://localhost"+path, encrypted)
	post.Header.Set(requestauth.NonceHeader, issued.Nonce)
	return exchange[Reply](t, port, post)
}

func exchange[Reply any](t *testing.T, port http.Handler, request *http.Request) (reply Reply, status int) {
	t.Helper()
	request.RemoteAddr = "127.0.0.1:40000"
	response := httptest.NewRecorder()
	port.ServeHTTP(response, request)
	if response.Code == http.StatusOK {
		require.NoError(t, json.Unmarshal(response.Body.Bytes(), &reply))
	}
	return reply, response.Code
}
