package member

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/bootstrap"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// startHub serves handler with a hub's key, and returns its address and a join token.
func startHub(t *testing.T, handler http.HandlerFunc) (string, link.Token) {
	identity, err := link.NewIdentity(link.NewKey(), "hub")
	require.NoError(t, err)
	server := httptest.NewUnstartedServer(handler)
	server.TLS = identity.ServerTLS()
	server.StartTLS()
	t.Cleanup(server.Close)
	return server.Listener.Addr().String(), identity.NewToken()
}

func TestARefusedTokenIsReportedAndNotSentAgainAtOnce(t *testing.T) {
	var joins atomic.Int32
	address, token := startHub(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != link.JoinPath {
			http.Error(w, `{"error": "no such member"}`, http.StatusUnauthorized)
			return
		}
		joins.Add(1)
		http.Error(w, `{"error": "the join token expired"}`, http.StatusUnprocessableEntity)
	})
	cluster := fixture.Cluster(t)
	recorder := events.NewFakeRecorder(10)
	m := New(Options{Release: client.ObjectKey{Name: "kuik-mesh"}, Hub: address, Log: slog.New(slog.DiscardHandler)},
		Dependencies{Live: cluster, Settings: &settings.Store{Cache: cluster}, Events: recorder})
	identity := bootstrap.AwaitIdentity(t.Context(), cluster, m.secret("member"), "paris", m.options.Log)
	s := &session{member: m, identity: identity, markConnectTried: func() {}}
	_, err := s.run(t.Context())
	require.ErrorContains(t, err, "there is no join token")

	given := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "kuik-mesh-fleet-token"}}
	given.Data = map[string][]byte{tokenEntry: []byte(token.Text())}
	require.NoError(t, cluster.Create(t.Context(), given))
	for range 3 {
		_, err := s.run(t.Context())
		s.warn(t.Context(), err)
	}
	assert.EqualValues(t, 1, joins.Load())
	require.Len(t, recorder.Events, 1)
	assert.Regexp(t, "JoinRefused .* the join token expired", <-recorder.Events)
}

func TestADownloadResumesAtTheByteReached(t *testing.T) {
	const content = "0123456789"
	address, token := startHub(t, func(w http.ResponseWriter, r *http.Request) {
		var request link.ImageRequest
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&request))
		// Each connection ends after five bytes, short of its length.
		w.Header().Set("Content-Length", fmt.Sprint(request.Part.Length))
		fmt.Fprint(w, content[request.Part.Offset:][:5])
	})
	identity, err := link.NewIdentity(link.NewKey(), "paris")
	require.NoError(t, err)
	var got strings.Builder
	request := link.ImageRequest{Part: api.Part{Length: int64(len(content))}}
	require.NoError(t, downloadPart(t.Context(), link.NewClient(address, token.Hub, identity), request, &got))
	assert.Equal(t, content, got.String())
}
