package statusport

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/requestauth"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// stallTimeout ends a stream whose other side has stopped.
const stallTimeout = time.Minute

// Exchange is one request that must be encrypted with the mesh secret, and its response.
type Exchange struct {
	w           http.ResponseWriter
	request     *http.Request
	ring        secret.Ring
	path, nonce string
}

// Context is the request's.
func (x *Exchange) Context() context.Context { return x.request.Context() }

// Response is for a reply that is not encrypted.
func (x *Exchange) Response() http.ResponseWriter { return x.w }

// Control is the connection's controller. Every real connection supports all its methods.
func (x *Exchange) Control() *http.ResponseController { return http.NewResponseController(x.w) }

// Decode decrypts and parses a request whose body is one JSON value.
func Decode[Request any](x *Exchange) (request Request, _ error) {
	_ = x.Control().SetReadDeadline(time.Now().Add(bodyTimeout))
	encrypted, err := io.ReadAll(http.MaxBytesReader(x.w, x.request.Body, MaxRequestSize))
	_ = x.Control().SetReadDeadline(time.Time{})
	if err != nil {
		return request, Errorf(http.StatusRequestEntityTooLarge, "the request is cut short or larger than %d bytes", MaxRequestSize)
	}
	body, err := requestauth.Decrypt(x.ring, x.path, x.nonce, encrypted)
	if err != nil {
		return request, Errorf(http.StatusForbidden, "%v; use the peer's own secret file", err)
	}
	if json.Unmarshal(body, &request) != nil {
		return request, Errorf(http.StatusBadRequest, "the request is not the JSON that %s takes", x.path)
	}
	return request, nil
}

// RequestStream decrypts a request whose body is a stream.
func (x *Exchange) RequestStream() io.Reader {
	return requestauth.NewReader(stallGuard{x}, x.ring, x.path, x.nonce)
}

// ResponseStream encrypts a response, bound to a path. Unless it is closed, the caller knows the response to be cut short.
func (x *Exchange) ResponseStream(path string) io.WriteCloser {
	x.w.Header().Set("Content-Type", "application/octet-stream")
	return requestauth.NewWriter(stallGuard{x}, x.ring, path, x.nonce)
}

// stallGuard extends the connection's deadline for as long as there is progress.
type stallGuard struct{ x *Exchange }

func (g stallGuard) Read(p []byte) (int, error) {
	_ = g.x.Control().SetReadDeadline(time.Now().Add(stallTimeout))
	return g.x.request.Body.Read(p)
}

func (g stallGuard) Write(p []byte) (int, error) {
	_ = g.x.Control().SetWriteDeadline(time.Now().Add(stallTimeout))
	return g.x.w.Write(p)
}
