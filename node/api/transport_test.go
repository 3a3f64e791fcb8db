package api_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestWithTransportSendsRequestsThroughIt(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"health":"ok"}`)
	}))
	defer server.Close()
	dial := func(ctx context.Context, protocol, _ string) (net.Conn, error) {
		return (&net.Dialer{}).DialContext(ctx, protocol, server.Listener.Addr().String())
	}
	client := api.NewClient("127.0.0.1:0", secret.Ring{}).WithTransport(&http.Transport{DialContext: dial})
	status, err := client.Status(t.Context())
	require.NoError(t, err)
	assert.Equal(t, api.HealthOK, status.Health)
}
