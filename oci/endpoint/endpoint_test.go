package endpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

func TestBothNameFormsReachTheSameRepository(t *testing.T) {
	for _, tc := range []struct{ path, ns, want string }{
		{"docker.io/library/nginx", "", "docker.io/library/nginx"},
		{"library/nginx", "docker.io", "docker.io/library/nginx"},
		{"nginx", "index.docker.io", "docker.io/library/nginx"},
		{"reg.example__5000/a/b", "", "reg.example:5000/a/b"},
		{"a.io/b", "127.0.0.1:1", "127.0.0.1:1/a.io/b"},
		{"a.io/b", "localhost:PORT", "a.io/b"},
		{"a.io/manifests/blobs/tags/list", "", "a.io/manifests/blobs/tags/list"},
	} {
		s := newFakeBackend()
		address := s.listen(t)
		ns := strings.Replace(tc.ns, "PORT", address[strings.LastIndexByte(address, ':')+1:], 1)
		client := testregistry.Client{Address: address, Repository: tc.path, Namespace: ns, Login: "u:p:with@odd/chars"}
		got, err := client.Pull(t.Context(), "v1")
		require.NoError(t, err, tc)
		assert.Equal(t, s.image.Digest, got)
		want := backendCall{Caller{Credential: oci.Credential{Username: "u", Password: "p:with@odd/chars"},
			Session: s.seen()[0].caller.Session}, tc.want}
		assert.NotEmpty(t, want.caller.Session)
		for _, v := range s.seen() {
			assert.Equal(t, want, v)
		}
		response, err := client.Open(t.Context(), http.MethodHead, "manifests/v1", nil)
		require.NoError(t, err)
		assert.Equal(t, ns, response.Header.Get("OCI-Namespace"))
		assert.Empty(t, s.log(), "a good pull logs nothing here")
	}
}

func TestManifestHeadersAreUpstreams(t *testing.T) {
	s := newFakeBackend()
	for _, method := range []string{"HEAD", "GET"} {
		header := ask(s.handler(), method, "/v2/a.io/b/manifests/v1", "", append(basic, "Accept-Encoding", "gzip")...).Header()
		assert.Equal(t, s.image.Digest.String(), header.Get("Docker-Content-Digest"))
		assert.Equal(t, s.image.Top().MediaType, header.Get("Content-Type"))
		assert.Equal(t, fmt.Sprint(s.image.Top().Size), header.Get("Content-Length"))
		assert.Empty(t, header.Get("Content-Encoding"))
	}
}

func TestMalformedRequestsAreRefusedBeforeAnyChallenge(t *testing.T) {
	s := newFakeBackend()
	for _, tc := range []struct {
		method, target, byteRange string
		status                    int
		code                      string
	}{
		{"GET", "/v2/a.io/UPPER/manifests/v1", "", 400, "NAME_INVALID"},
		{"GET", "/v2/a.io/../b/manifests/v1", "", 400, "NAME_INVALID"},
		{"GET", "/v2/library/nginx/manifests/v1", "", 400, "NAME_INVALID"},
		{"GET", "/v2/a.io/" + strings.Repeat("a", 256) + "/tags/list", "", 400, "NAME_INVALID"},
		{"GET", "/v2/b/manifests/v1?ns=a.io/c", "", 400, "NAME_INVALID"},
		{"GET", "/v2/a.io/b/manifests/sha256:wrong", "", 400, "DIGEST_INVALID"},
		{"GET", "/v2/a.io/b/blobs/v1", "", 400, "DIGEST_INVALID"},
		{"GET", "/v2/a.io/b/referrers/v1", "", 400, "DIGEST_INVALID"},
		{"GET", "/v2/a.io/b/manifests/.v1", "", 404, "MANIFEST_UNKNOWN"},
		{"GET", "/v2/a.io/b/tags/list?n=-1", "", 400, "PAGINATION_NUMBER_INVALID"},
		{"GET", s.blobPath(), "bytes=9-1", 416, "RANGE_INVALID"},
		{"GET", s.blobPath(), "bytes=x", 416, "RANGE_INVALID"},
		{"GET", "/v2/_catalog", "", 404, "UNSUPPORTED"},
		{"GET", "/", "", 404, "UNSUPPORTED"},
		{"POST", "/v2/a.io/b/blobs/uploads/", "", 405, "UNSUPPORTED"},
		{"PUT", "/v2/a.io/b/manifests/v1", "", 405, "UNSUPPORTED"},
		{"DELETE", s.blobPath(), "", 405, "UNSUPPORTED"},
	} {
		response := ask(s.handler(), tc.method, tc.target, "", "Range", tc.byteRange)
		assert.Equal(t, tc.status, response.Code, tc)
		assert.Equal(t, tc.code, decode[errorBody](t, response).Errors[0].Code, tc)
	}
	assert.Empty(t, s.seen())
}

func TestOnlyLoopbackNamesAreAnswered(t *testing.T) {
	for host, want := range map[string]int{
		"localhost": 401, "LOCALHOST.:1": 401, "127.0.0.2:7439": 401, "[::1]:7439": 401, "[::1]": 401,
		"rebound.example:7439": 403, "localhost.example": 403, "192.0.2.1": 403, "localhost:x": 403, "": 403,
	} {
		as := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Host = host
			newFakeBackend().handler().ServeHTTP(w, r)
		})
		assert.Equal(t, want, ask(as, "GET", "/v2/", "").Code, host)
	}
}

func TestBackendErrorsReachTheCallerAndTheLog(t *testing.T) {
	limited := oci.Errorf(429, "TOOMANYREQUESTS", "quota used")
	limited.RetryAfter = 1500 * time.Millisecond
	for _, tc := range []struct {
		failure          error
		status           int
		code, retryAfter string
	}{
		{fmt.Errorf("a.io: %w", limited), 429, "TOOMANYREQUESTS", "2"},
		{errors.New("a.io cannot be reached"), 502, "UNAVAILABLE", ""},
		{context.Canceled, 503, "UNAVAILABLE", ""},
		{oci.Errorf(302, "", "no refusal"), 502, "UNAVAILABLE", ""},
	} {
		s := newFakeBackend()
		s.failure = tc.failure
		response := ask(s.handler(), "GET", "/v2/a.io/b/manifests/v1", "", basic...)
		assert.Equal(t, tc.status, response.Code)
		assert.Equal(t, tc.retryAfter, response.Header().Get("Retry-After"))
		assert.Equal(t, []errorEntry{{tc.code, tc.failure.Error()}}, decode[errorBody](t, response).Errors)
		assert.Contains(t, s.log(), tc.failure.Error())
		assert.NotContains(t, s.log(), "dTpw")
	}
}

func TestRanges(t *testing.T) {
	s := newFakeBackend()
	content := s.image.Largest.Bytes()
	for _, tc := range []struct {
		byteRange, ifRange string
		status, from, to   int
	}{
		{"", "", 200, 0, 1000},
		{"bytes=0-", "", 206, 0, 1000},
		{"bytes=10-19", "", 206, 10, 20},
		{"bytes=999-99999999999999999999", "", 206, 999, 1000},
		{"bytes=-10", etag(s.image.Largest.Digest), 206, 990, 1000},
		{"bytes=-2000", "", 206, 0, 1000},
		{"bytes=-10", `"other"`, 200, 0, 1000},
		{"bytes=5-6,1000-1001", "", 206, 5, 7},
		{"bytes=0-,0-", "", 200, 0, 1000},
		{"bytes=0-500,500-", "", 200, 0, 1000},
		{"bytes=0-0" + strings.Repeat(",0-0", maxRanges), "", 200, 0, 1000},
		{"lines=1-2", "", 200, 0, 1000},
	} {
		response := ask(s.handler(), "GET", s.blobPath(), "", append(basic, "Range", tc.byteRange, "If-Range", tc.ifRange)...)
		assert.Equal(t, tc.status, response.Code, tc)
		assert.Equal(t, content[tc.from:tc.to], response.Body.Bytes(), tc)
		assert.Equal(t, strconv.Itoa(tc.to-tc.from), response.Header().Get("Content-Length"), tc)
		if tc.status == http.StatusPartialContent {
			assert.Equal(t, fmt.Sprintf("bytes %d-%d/1000", tc.from, tc.to-1), response.Header().Get("Content-Range"))
		}
	}
	for _, outside := range []string{"bytes=1000-", "bytes=-0", "bytes=1000-1001,2000-"} {
		response := ask(s.handler(), "GET", s.blobPath(), "", append(basic, "Range", outside)...)
		assert.Equal(t, http.StatusRequestedRangeNotSatisfiable, response.Code)
		assert.Equal(t, "bytes */1000", response.Header().Get("Content-Range"))
	}
	empty := "/v2/a.io/b/blobs/" + s.image.Blobs[1].Digest.String()
	assert.Equal(t, http.StatusOK, ask(s.handler(), "GET", empty, "", append(basic, "Range", "bytes=0-")...).Code)
}

func TestFailureToOpenIsAStatusUnlessItCameLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for delay, want := range map[time.Duration]int{headerTimeout - time.Second: 404, time.Minute: 200} {
			s := newFakeBackend()
			s.decrypt = func(context.Context) (io.ReadCloser, error) {
				time.Sleep(delay)
				return nil, oci.Errorf(404, "BLOB_UNKNOWN", "no source has it")
			}
			assert.Equal(t, http.StatusOK, ask(s.handler(), "HEAD", s.blobPath(), "", basic...).Code, "HEAD opens nothing")
			response := ask(s.handler(), "GET", s.blobPath(), "", basic...)
			assert.Equal(t, want, response.Code)
			assert.Equal(t, want == 200, response.Header().Get("Content-Length") == "1000" && response.Body.Len() == 0)
			assert.Contains(t, s.log(), "no source has it")
		}
	})
}

func TestHeadersAreSentWhileOpenIsSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeBackend()
		s.decrypt = func(context.Context) (io.ReadCloser, error) {
			time.Sleep(time.Minute)
			return io.NopCloser(s.image.Largest.Reader(0)), nil
		}
		began, timing := time.Now(), &firstFlush{}
		timed := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			timing.ResponseWriter = w
			s.handler().ServeHTTP(timing, r)
		})
		assert.Equal(t, s.image.Largest.Bytes(), ask(timed, "GET", s.blobPath(), "", basic...).Body.Bytes())
		assert.Equal(t, headerTimeout, timing.at.Sub(began))
		assert.Less(t, headerTimeout, 2*time.Second)
		assert.Equal(t, time.Minute+writeTimeout, timing.deadline.Sub(began), "the deadline moves with each write")
	})
}

type firstFlush struct {
	http.ResponseWriter
	at, deadline time.Time
}

func (f *firstFlush) Flush() {
	if f.at.IsZero() {
		f.at = time.Now()
	}
}

func (f *firstFlush) SetWriteDeadline(deadline time.Time) error {
	f.deadline = deadline
	return nil
}

func TestBytesFlowAsTheyArriveAndABreakIsAnUnexpectedEOF(t *testing.T) {
	for _, ending := range []error{errors.New("the parent died"), nil} {
		s := newFakeBackend()
		reader, source := io.Pipe()
		s.decrypt = func(context.Context) (io.ReadCloser, error) { return reader, nil }
		client := testregistry.Client{Address: s.listen(t), Repository: "a.io/b", HTTP: &http.Client{Transport: &http.Transport{}}}
		response, err := client.Open(t.Context(), "GET", "blobs/"+s.image.Largest.Digest.String(), nil)
		require.NoError(t, err)
		_, err = source.Write([]byte("abc"))
		require.NoError(t, err)
		_, err = io.ReadFull(response.Body, make([]byte, 3))
		require.NoError(t, err)

		source.CloseWithError(ending)
		_, err = io.ReadAll(response.Body)
		assert.Equal(t, io.ErrUnexpectedEOF, err, "containerd resumes after exactly this error")
		assert.Contains(t, s.log(), "sent=3")
	}
}

func TestRequestsPastTheLimitAreRefusedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, release := newFakeBackend(), make(chan struct{})
		s.decrypt = func(context.Context) (io.ReadCloser, error) {
			<-release
			return http.NoBody, nil
		}
		h := New(Config{Backend: s, TokenKey: testKey, MaxRequests: 2})
		for range 2 {
			go ask(h, "GET", s.blobPath(), "", basic...)
		}
		synctest.Wait()
		refused := ask(h, "GET", "/v2/", "", basic...)
		assert.Equal(t, http.StatusTooManyRequests, refused.Code)
		assert.Contains(t, refused.Body.String(), "2 requests")
		close(release)
		synctest.Wait()
		assert.Equal(t, http.StatusOK, ask(h, "GET", "/v2/", "", basic...).Code)
	})
}
