package endpoint

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func FuzzRoute(f *testing.F) {
	image := newFakeBackend().image
	f.Add("GET", "localhost:7439", "/v2/a.io/b/manifests/v1", "", "Basic dTpw", "")
	f.Add("HEAD", "[::1]:7439", "/v2/blobs/blobs/"+image.Largest.Digest.String(), "ns=docker.io", "Bearer x", "")
	f.Add("GET", "127.0.0.1:7439", "/v2/a.io__1/b/tags/list", "n=1&last=a&ns=localhost:7439", "Basic dTpw", "")
	f.Add("GET", "localhost", "/v2/a.io/b/referrers/"+image.Digest.String(), "n=1&artifactType=a+b", "Basic dTpw", "")
	f.Add("POST", "localhost", "/token", "ns=a.io", "", "grant_type=password&username=u&password=p&scope=repository:a.io/b:pull")
	f.Add("GET", "localhost", "/token", "scope=repository:a.io/b:pull+registry:catalog:*", "Basic dTpw", "")
	f.Fuzz(func(t *testing.T, method, host, path, query, authorization, body string) {
		s := &fakeBackend{image: image, tags: []string{"a", "b", "c"}, referrers: `{"manifests": [{"digest": "a"}, {"digest": "b"}]}`}
		response := httptest.NewRecorder()
		s.handler().ServeHTTP(response, &http.Request{
			Method: method, Host: host, URL: &url.URL{Path: path, RawQuery: query}, Body: io.NopCloser(strings.NewReader(body)),
			Header: http.Header{"Authorization": {authorization}, "Content-Type": {"application/x-www-form-urlencoded"}},
		})
		require.Less(t, response.Code, 500)
		if response.Code >= 400 {
			require.Len(t, decode[errorBody](t, response).Errors, 1)
		}
		for name, values := range response.Header() {
			require.False(t, strings.ContainsAny(values[0], "\r\n\\"), "%s: %q", name, values[0])
		}
		for _, v := range s.seen() {
			repo, err := ref.ParseRepository(v.repo)
			require.NoError(t, err)
			require.Equal(t, v.repo, repo.String())
		}
	})
}

// FuzzRange holds every range that we serve against what net/http serves.
func FuzzRange(f *testing.F) {
	for _, seed := range []string{"bytes=0-", "bytes=5-9", "bytes=-5", "bytes=1000-", "bytes=0-1, 4-5", "items=1",
		"bytes=1-99999999999999999999"} {
		f.Add(seed)
	}
	s := newFakeBackend()
	h, content := New(Config{Backend: s, TokenKey: testKey}), string(s.image.Largest.Bytes())
	standard := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", blobType)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
	})
	f.Fuzz(func(t *testing.T, header string) {
		s.calls = nil
		got := ask(h, "GET", s.blobPath(), "", append(basic, "Range", header)...)
		require.Equal(t, strconv.Itoa(got.Body.Len()), got.Header().Get("Content-Length"))
		switch want := ask(standard, "GET", "/", "", "Range", header); got.Code {
		case http.StatusOK:
			require.Equal(t, content, got.Body.String())
		case http.StatusPartialContent:
			if want.Code == http.StatusPartialContent {
				require.Equal(t, want.Header().Get("Content-Range"), got.Header().Get("Content-Range"))
				require.Equal(t, withoutBoundary(want), withoutBoundary(got))
			}
		default:
			require.Equal(t, http.StatusRequestedRangeNotSatisfiable, got.Code)
		}
	})
}

// withoutBoundary removes what is random from a multipart body.
func withoutBoundary(response *httptest.ResponseRecorder) string {
	_, boundary, _ := strings.Cut(response.Header().Get("Content-Type"), "boundary=")
	return strings.ReplaceAll(response.Body.String(), boundary, "")
}

func FuzzToken(f *testing.F) {
	tokens, now := newTokenCipher(testKey), time.Unix(1e9, 0)
	f.Add("user", "p\xffss", "a.io", claims{expires: now}.encode(), uint(3))
	f.Fuzz(func(t *testing.T, username, password, registry string, noise []byte, flip uint) {
		if decoded, ok := decodeClaims(noise); ok {
			again, _ := decodeClaims(decoded.encode())
			require.Equal(t, decoded, again)
		}
		_, ok := tokens.decrypt(string(noise), now)
		require.False(t, ok)

		want := claims{
			caller:     Caller{Session: "s", Credential: oci.Credential{Username: username, Password: password, IdentityToken: string(noise)}},
			registries: []string{registry},
			expires:    now.Add(time.Second),
		}
		token := tokens.encrypt(want)
		got, ok := tokens.decrypt(token, now)
		require.True(t, ok)
		require.Equal(t, want, got)

		altered := []byte(token)
		altered[flip%uint(len(token)-1)] ^= 1 // the last character has bits that mean nothing
		_, ok = tokens.decrypt(string(altered), now)
		require.False(t, ok)
	})
}
