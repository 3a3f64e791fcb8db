package upstream

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	tr "github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func TestAMirrorIsAskedFirstWithThePeersOwnCredential(t *testing.T) {
	withoutProxy(t)
	mirror := startRegistry(t, tr.Options{})
	mirror.Push("hub/a/b", "v1", image)
	mirror.Restrict("hub/a/b", "bob:bobs-password")
	client := newClient(t, Config{
		Mirrors: []string{"index.docker.io=http://" + mirror.Address() + "/v2/hub/"},
		MirrorLogin: func(_ context.Context, repo ref.Repository) oci.Credential {
			assert.Equal(t, mirror.Address()+"/hub/a/b", repo.String())
			return bob
		},
	})
	_, err := pull(t.Context(), client, repoAt("docker.io"), ann)
	require.NoError(t, err)
	_, err = client.Resolve(t.Context(), repoAt("docker.io"), ann, "missing")
	assert.ErrorContains(t, err, "no route to registry-1.docker.io:443")
	assert.ErrorContains(t, err, "mirror "+mirror.Address()+"/hub/a/b answers 404")
}

func TestAMirrorNeverSeesACallersCredentialNorDecidesARefusal(t *testing.T) {
	up := startRegistry(t, tr.Options{})
	up.Restrict("a/b", annCredential)
	mirror := script(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Empty(t, r.Header.Get("Authorization"))
		assert.Equal(t, up.Address(), r.URL.Query().Get("ns"))
		demand(w, "Basic")
	})
	client := newClient(t, Config{Insecure: []string{up.Address()}, Mirrors: []string{up.Address() + "=http://" + mirror}})
	_, err := pull(t.Context(), client, repoAt(up.Address()), ann)
	require.NoError(t, err)
	_, err = client.Resolve(t.Context(), repoAt(up.Address()), ann, "missing")
	assert.Equal(t, http.StatusNotFound, oci.StatusOf(err))
}

func TestAnUnresponsiveMirrorIsTriedLastForAWhile(t *testing.T) {
	up, mirror := startRegistry(t, tr.Options{}), startRegistry(t, tr.Options{})
	client := newClient(t, Config{Insecure: []string{up.Address()}, Mirrors: []string{up.Address() + "=http://" + mirror.Address()}})
	mirror.Fail(tr.Down)
	_, err := pull(t.Context(), client, repoAt(up.Address()), anonymous)
	require.NoError(t, err)
	assert.Equal(t, 1, mirror.Counts().Requests)
	assert.NotNil(t, client.route(operation{repo: repoAt(up.Address())}, time.Now().Add(unresponsiveDemotion))[0])

	mirror.Fail(tr.Healthy)
	up.Fail(tr.Down)
	_, err = pull(t.Context(), client, repoAt(up.Address()), anonymous)
	assert.NoError(t, err)
}
