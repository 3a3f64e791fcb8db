package page

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"path"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func get(t *testing.T, target string, mayRead bool) *httptest.ResponseRecorder {
	routes := http.NewServeMux()
	Register(routes, func(*http.Request) bool { return mayRead })
	response := httptest.NewRecorder()
	routes.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, target, nil))
	return response
}

func TestACallerWithoutTheTokenGetsTheSamePageWithStatus401(t *testing.T) {
	allowed, refused := get(t, "/", true), get(t, "/", false)
	assert.Equal(t, http.StatusOK, allowed.Code)
	assert.Equal(t, http.StatusUnauthorized, refused.Code)
	assert.Equal(t, "Bearer", refused.Header().Get("WWW-Authenticate"))
	assert.Equal(t, allowed.Body.String(), refused.Body.String())
	assert.Contains(t, refused.Header().Get("Content-Security-Policy"), "default-src 'none'")
}

func TestEveryAssetIsReferencedAndServedWithoutTheToken(t *testing.T) {
	reference := regexp.MustCompile(`(?:"assets/|from '\./)([\w.]+)`)
	types := map[string]string{".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
	reached := map[string]bool{}
	var visit func(content string)
	visit = func(content string) {
		for _, match := range reference.FindAllStringSubmatch(content, -1) {
			name := "assets/" + match[1]
			if reached[name] {
				continue
			}
			reached[name] = true
			response := get(t, "/"+name, false)
			require.Equal(t, http.StatusOK, response.Code, name)
			assert.Equal(t, types[path.Ext(name)]+"; charset=utf-8", response.Header().Get("Content-Type"), name)
			visit(response.Body.String())
		}
	}
	visit(get(t, "/", false).Body.String())

	embedded, err := fs.Glob(files, "assets/*")
	require.NoError(t, err)
	for _, name := range embedded {
		assert.True(t, reached[name], "nothing loads %s", name)
	}
}

func TestOtherPathsAreNotFound(t *testing.T) {
	for _, target := range []string{"/index.html", "/assets/", "/assets/missing.js", "/assets/..%2Findex.html"} {
		assert.Equal(t, http.StatusNotFound, get(t, target, true).Code, target)
	}
}
