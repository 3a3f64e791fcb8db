package link_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
)

func identity(t testing.TB, name string) *link.Identity {
	t.Helper()
	made, err := link.NewIdentity(link.NewKey(), name)
	require.NoError(t, err)
	return made
}

func TestOnlyItsHubAcceptsAToken(t *testing.T) {
	hub := identity(t, "hub")
	text := hub.NewToken().Text()
	token, err := link.ParseToken("\ufeff " + text + "\r\n")
	require.NoError(t, err)
	assert.True(t, hub.Issued(token))
	assert.False(t, identity(t, "hub").Issued(token))
	token.ID = hub.NewToken().ID
	assert.False(t, hub.Issued(token))

	_, err = link.ParseToken(text[:len(text)-1])
	require.ErrorContains(t, err, "cut short")
	assert.NotContains(t, err.Error(), token.Hub[:8])
}

func FuzzParseToken(f *testing.F) {
	f.Add(identity(f, "hub").NewToken().Text())
	f.Fuzz(func(t *testing.T, text string) {
		if token, err := link.ParseToken(text); err == nil {
			assert.Contains(t, text, token.Text())
		}
	})
}

func TestEachSideKnowsTheOtherByItsKey(t *testing.T) {
	hub, member := identity(t, "hub"), identity(t, "paris")
	callers := make(chan link.Caller, 2)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		callers <- link.CallerOf(r.TLS)
		http.Error(w, `{"error": "not yet"}`, http.StatusForbidden)
	}))
	server.TLS = hub.ServerTLS()
	server.StartTLS()
	defer server.Close()
	join := func(fingerprint string) error {
		client := link.NewClient(server.Listener.Addr().String(), fingerprint, member)
		defer client.Close()
		return client.Join(t.Context(), link.Application{Token: "secret"})
	}

	require.ErrorContains(t, join(identity(t, "hub").Fingerprint()), "does not have the hub's key")
	assert.Empty(t, callers, "the token went to a stranger")
	err := join(hub.Fingerprint())
	require.EqualError(t, err, "not yet")
	assert.Equal(t, http.StatusForbidden, link.StatusOf(err))
	assert.Equal(t, link.Caller{Name: "paris", Key: member.Fingerprint()}, <-callers)
}

func TestBadNamesAndLabels(t *testing.T) {
	require.NoError(t, link.CheckName("paris-2"))
	require.NoError(t, link.CheckLabels(map[string]string{"example.org/region": "eu"}))
	assert.ErrorContains(t, link.CheckName("Paris"), "lower-case")
	assert.ErrorContains(t, link.CheckLabels(map[string]string{"kuik-mesh.io/cluster": "berlin"}), "the hub's own")
	assert.ErrorContains(t, link.CheckLabels(map[string]string{"region": strings.Repeat("e", 64)}), "not valid")
}
