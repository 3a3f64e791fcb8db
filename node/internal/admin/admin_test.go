package admin_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/requestauth"
)

func evict(t *testing.T, p *nodetest.Peer, tag string) ([]string, int) {
	t.Helper()
	result, status := nodetest.Post[api.EvictResult](t, p.StatusPort, "/v1/evict", api.EvictRequest{Image: nodetest.Repo + ":" + tag})
	return result.Digests, status
}

func TestEvictingATagCoversItsEarlierDigestsExceptThoseWantedUnderAnotherName(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		var history []*testregistry.Image
		for seed := range 3 {
			history = append(history, c.Push("v1", nodetest.NewImage(seed)))
			p.Prefetch("v1", "")
		}
		stable := c.Push("stable", history[1])
		p.Prefetch("stable", "")

		digests, _ := evict(t, p, "v1")
		assert.Equal(t, []string{history[2].Digest.String(), history[0].Digest.String()}, digests)
		time.Sleep(time.Second)
		assert.False(t, p.Stores(history[0]))
		assert.True(t, p.Stores(stable))
		_, status := evict(t, p, "v1")
		assert.Equal(t, http.StatusNotFound, status)
	})
}

func TestAPinnedImageIsNotEvicted(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1))
		p.Prefetch("v1", "")
		p.Pin("v1", 0)
		_, status := evict(t, p, "v1")
		assert.Equal(t, http.StatusConflict, status)
		assert.False(t, p.State(image).Image.Tombstoned())
	})
}

func TestAnOperatorCannotStopTheDrainOfAMachineThatIsLeaving(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		stopDrain := func() int {
			_, status := nodetest.Post[api.DrainResult](t, p.StatusPort, "/v1/drain", api.DrainRequest{})
			return status
		}
		p.Availability.SetMachine(false, "is cordoned")
		assert.Equal(t, http.StatusConflict, stopDrain())
		p.Availability.SetMachine(false, "")
		assert.Equal(t, http.StatusOK, stopDrain())
	})
}

func TestRoutesThatGoByContentRefuseANameWithoutADigest(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		for _, path := range []string{"/v1/take", api.DescribePath, api.PartPath} {
			_, status := nodetest.Post[struct{}](t, p.StatusPort, path, api.PartRequest{Image: nodetest.Repo + ":v1"})
			assert.Equal(t, http.StatusBadRequest, status, path)
		}
	})
}

func TestEveryRouteRefusesARequestThatIsNotEncryptedWithTheSecret(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		for _, path := range []string{
			"/v1/pins", "/v1/pins/change", "/v1/fetch", "/v1/take", "/v1/drain", "/v1/evict", "/v1/diagnose", "/v1/export",
			api.DescribePath, api.PartPath, api.AdoptPath,
		} {
			issued, _ := nodetest.Get[requestauth.Nonce](t, p.StatusPort, requestauth.NoncePath)
			request := httptest.NewRequestWithContext(t.Context(), http.MethodPost, path, strings.NewReader("{}"))
			request.Header.Set(requestauth.NonceHeader, issued.Nonce)
			response := httptest.NewRecorder()
			p.StatusPort.ServeHTTP(response, request)
			assert.Equal(t, http.StatusForbidden, response.Code, path)
		}
	})
}
