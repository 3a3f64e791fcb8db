package fleet

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
)

var release = client.ObjectKey{Namespace: "system", Name: "kuik-mesh"}

func secret(name string, data map[string][]byte) *corev1.Secret {
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: release.Namespace, Name: name}, Data: data}
}

func TestInvite(t *testing.T) {
	cluster := fixture.Cluster(t)
	for want, invitation := range map[string]Invitation{
		"give up to 168h":      {Life: maxTokenTTL + time.Hour},
		"not a cluster's name": {Life: time.Hour, Cluster: "Paris"},
		"this is no hub":       {Life: time.Hour},
	} {
		_, err := Invite(t.Context(), cluster, release, invitation)
		require.ErrorContains(t, err, want)
	}
	require.NoError(t, cluster.Create(t.Context(), secret("kuik-mesh-fleet-hub", map[string][]byte{"key.pem": link.NewKey()})))
	text, err := Invite(t.Context(), cluster, release, Invitation{Life: time.Hour})
	require.NoError(t, err)
	_, err = link.ParseToken(text)
	require.NoError(t, err)
}

func TestKubeconfigHasTheServerAndThePushToken(t *testing.T) {
	cluster := fixture.Cluster(t, secret("kuik-mesh-fleet-push", map[string][]byte{"token": []byte("hush")}))
	_, err := Kubeconfig(t.Context(), cluster, release, "http://berlin.example")
	require.ErrorContains(t, err, "give https://HOST:PORT")

	text, err := Kubeconfig(t.Context(), cluster, release, "https://berlin.example:6443")
	require.NoError(t, err)
	config, err := clientcmd.RESTConfigFromKubeConfig(text)
	require.NoError(t, err)
	assert.Equal(t, "https://berlin.example:6443", config.Host)
	assert.Equal(t, "hush", config.BearerToken)
}
