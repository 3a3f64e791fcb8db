package endpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

var testKey = bytes.Repeat([]byte{7}, keySize)

// fakeBackend is a Backend that has one image under every name, and notes who asks.
type fakeBackend struct {
	image     *testregistry.Image
	tags      []string
	referrers string
	failure   error
	delay     time.Duration                                    // of authorizing a request for a blob
	decrypt   func(ctx context.Context) (io.ReadCloser, error) // instead of the real content

	mu     sync.Mutex
	calls  []backendCall
	logged bytes.Buffer
}

type backendCall struct {
	caller Caller
	repo   string
}

func newFakeBackend() *fakeBackend {
	return &fakeBackend{image: testregistry.NewImage(testregistry.Spec{Layers: []int64{1000, 0}}), referrers: "{}"}
}

func (s *fakeBackend) note(c Caller, repo ref.Repository) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, backendCall{c, repo.String()})
	return s.failure
}

func (s *fakeBackend) seen() []backendCall {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls
}

func (s *fakeBackend) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.logged.Write(line)
}

func (s *fakeBackend) log() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.logged.String()
}

func (s *fakeBackend) Manifest(_ context.Context, c Caller, image ref.Image, headOnly bool) (Manifest, error) {
	if err := s.note(c, image.Repository); err != nil {
		return Manifest{}, err
	}
	for _, m := range s.image.Manifests {
		if m.Digest == image.Digest || (image.Tag == "v1" && m.Digest == s.image.Digest) {
			found := Manifest{Digest: m.Digest, MediaType: m.MediaType, Size: m.Size}
			if !headOnly {
				found.Body = m.Bytes()
			}
			return found, nil
		}
	}
	return Manifest{}, oci.Errorf(http.StatusNotFound, "MANIFEST_UNKNOWN", "no such manifest")
}

func (s *fakeBackend) Blob(_ context.Context, c Caller, repo ref.Repository, d digest.Digest) (Blob, error) {
	time.Sleep(s.delay)
	for _, blob := range s.image.Blobs {
		if blob.Digest == d {
			return fakeBlob{s, blob}, s.note(c, repo)
		}
	}
	return nil, oci.Errorf(http.StatusNotFound, "BLOB_UNKNOWN", "no such blob")
}

func (s *fakeBackend) Tags(_ context.Context, c Caller, repo ref.Repository) ([]string, error) {
	return s.tags, s.note(c, repo)
}

func (s *fakeBackend) Referrers(_ context.Context, c Caller, repo ref.Repository, _ digest.Digest) ([]byte, error) {
	return []byte(s.referrers), s.note(c, repo)
}

type fakeBlob struct {
	fakeBackend *fakeBackend
	blob        testregistry.Blob
}

func (b fakeBlob) Size() int64 { return b.blob.Size }

func (b fakeBlob) Open(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	if b.fakeBackend.decrypt != nil {
		return b.fakeBackend.decrypt(ctx)
	}
	return io.NopCloser(io.LimitReader(b.blob.Reader(offset), length)), nil
}

func (s *fakeBackend) handler() http.Handler {
	return New(Config{Backend: s, TokenKey: testKey, Log: slog.New(slog.NewTextHandler(s, nil))})
}

// listen serves the fakeBackend on a real socket, and returns its address.
func (s *fakeBackend) listen(t *testing.T) string {
	server := httptest.NewServer(s.handler())
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func (s *fakeBackend) blobPath() string { return "/v2/a.io/b/blobs/" + s.image.Largest.Digest.String() }

// basic is the shortest way past the challenge.
var basic = []string{"Authorization", "Basic dTpw"}

// ask makes one request; headers are pairs of name and value.
func ask(h http.Handler, method, target, body string, headers ...string) *httptest.ResponseRecorder {
	request := httptest.NewRequest(method, "http://localhost:7439"+target, strings.NewReader(body))
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	recorder := httptest.NewRecorder()
	h.ServeHTTP(recorder, request)
	return recorder
}

func decode[T any](t *testing.T, response *httptest.ResponseRecorder) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal(response.Body.Bytes(), &value), response.Body.String())
	return value
}
