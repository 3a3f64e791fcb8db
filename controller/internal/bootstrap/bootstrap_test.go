package bootstrap

import (
	"crypto/x509"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
)

const host = "webhook.system.svc"

func newConfig(t *testing.T, objects ...client.Object) Config {
	webhooks := &admissionv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: "hooks"}, Webhooks: []admissionv1.MutatingWebhook{{Name: "a"}, {Name: "b"}},
	}
	return Config{
		Client: fixture.Cluster(t, append(objects, webhooks)...), Namespace: "system",
		MeshSecret: "mesh", GenerateMeshSecret: true, TLSSecret: "tls", Host: host, Webhooks: "hooks",
	}
}

func requireTrusted(t *testing.T, config Config, leaf *x509.Certificate) {
	var webhooks admissionv1.MutatingWebhookConfiguration
	require.NoError(t, config.Client.Get(t.Context(), client.ObjectKey{Name: "hooks"}, &webhooks))
	for _, hook := range webhooks.Webhooks {
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(hook.ClientConfig.CABundle)
		_, err := leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots})
		require.NoError(t, err)
	}
}

func TestControllerPodsAgreeAndADeletedSecretComesBack(t *testing.T) {
	config := newConfig(t)
	first, second := New(config), New(config)
	require.NoError(t, first.check(t.Context()))
	require.NoError(t, config.Client.Delete(t.Context(), Generated("system", "mesh")))
	ring := first.Secret()
	require.NoError(t, first.check(t.Context()))
	require.NoError(t, second.check(t.Context()))
	assert.True(t, !ring.Empty() && ring.Equal(second.Secret()))
	assert.Equal(t, first.certificate.Load().Certificate, second.certificate.Load().Certificate)
	requireTrusted(t, config, second.certificate.Load().Leaf)
}

func TestRenewalKeepsTheOldCertificateTrusted(t *testing.T) {
	issued := time.Now().Add(time.Hour - validity)
	data, err := issue(host, issued, nil)
	require.NoError(t, err)
	old, _ := usable(data, host, issued)
	config := newConfig(t, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "system", Name: "tls"}, Data: data})
	reconciler := New(config)
	require.NoError(t, reconciler.check(t.Context()))
	assert.Greater(t, time.Until(reconciler.certificate.Load().Leaf.NotAfter), renewBefore)
	requireTrusted(t, config, reconciler.certificate.Load().Leaf)
	requireTrusted(t, config, old.Leaf)
}

func TestAGivenSecretIsNeverMade(t *testing.T) {
	config := newConfig(t)
	config.GenerateMeshSecret = false
	reconciler := New(config)
	require.ErrorContains(t, reconciler.check(t.Context()), `key "secret" of the Secret system/mesh`)
	assert.True(t, reconciler.Secret().Empty())
	assert.NotNil(t, reconciler.certificate.Load(), "the webhook does not wait for it")
}
