package endpoint

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

func TestAFailedHeadHasItsReasonInTheStatusLine(t *testing.T) {
	backend := newFakeBackend()
	message := "a.io is down\r\nInjected: é" + strings.Repeat("x", 1000)
	backend.failure = &oci.Error{Status: http.StatusServiceUnavailable, Message: message, RetryAfter: time.Second}
	token := decode[tokenBody](t, ask(backend.handler(), http.MethodGet, "/token?scope=repository:a.io/b:pull", "")).Token
	request, err := http.NewRequestWithContext(t.Context(), http.MethodHead, "http://"+backend.listen(t)+"/v2/a.io/b/manifests/v1", nil)
	require.NoError(t, err)
	request.Header.Set("Authorization", "Bearer "+token)
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()

	assert.Equal(t, http.StatusServiceUnavailable, response.StatusCode)
	assert.Regexp(t, `^503 Service Unavailable: .*a.io is down  Injected:  x+$`, response.Status)
	assert.Less(t, len(response.Status), 600)
	assert.Empty(t, response.Header.Get("Injected"))
	assert.Equal(t, "1", response.Header.Get("Retry-After"))
}
