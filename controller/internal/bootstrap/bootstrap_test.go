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

func newCluster(t *testing.T, objects ...client.Object) client.Client {
	webhooks := &admissionv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: "hooks"}, Webhooks: []admissionv1.MutatingWebhook{{Name: "a"}, {Name: "b"}},
	}
	return fixture.Cluster(t, append(objects, webhooks)...)
}

func newReconciler(cluster client.Client) *Reconciler {
	return &Reconciler{
		Client: cluster, Namespace: "system", MeshSecret: "mesh", GenerateMeshSecret: true, TLSSecret: "tls", Host: host, Webhooks: "hooks",
	}
}

func requireTrusted(t *testing.T, cluster client.Client, leaf *x509.Certificate) {
	var webhooks admissionv1.MutatingWebhookConfiguration
	require.NoError(t, cluster.Get(t.Context(), client.ObjectKey{Name: "hooks"}, &webhooks))
	for _, hook := range webhooks.Webhooks {
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(hook.ClientConfig.CABundle)
		_, err := leaf.Verify(x509.VerifyOptions{DNSName: host, Roots: roots})
		require.NoError(t, err)
	}
}

func TestControllerPodsAgreeAndADeletedSecretComesBack(t *testing.T) {
	cluster := newCluster(t)
	first, second := newReconciler(cluster), newReconciler(cluster)
	require.NoError(t, first.check(t.Context()))
	require.NoError(t, cluster.Delete(t.Context(), Generated("system", "mesh")))
	ring := first.Secret()
	require.NoError(t, first.check(t.Context()))
	require.NoError(t, second.check(t.Context()))
	assert.True(t, !ring.Empty() && ring.Equal(second.Secret()))
	assert.Equal(t, first.certificate.Load().Certificate, second.certificate.Load().Certificate)
	requireTrusted(t, cluster, second.certificate.Load().Leaf)
}

func TestRenewalKeepsTheOldCertificateTrusted(t *testing.T) {
	issued := time.Now().Add(time.Hour - validity)
	data, err := issue(host, issued, nil)
	require.NoError(t, err)
	old, _ := usable(data, host, issued)
	cluster := newCluster(t, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "system", Name: "tls"}, Data: data})
	reconciler := newReconciler(cluster)
	require.NoError(t, reconciler.check(t.Context()))
	assert.Greater(t, time.Until(reconciler.certificate.Load().Leaf.NotAfter), renewBefore)
	requireTrusted(t, cluster, reconciler.certificate.Load().Leaf)
	requireTrusted(t, cluster, old.Leaf)
}

func TestAGivenSecretIsNeverMade(t *testing.T) {
	reconciler := newReconciler(newCluster(t))
	reconciler.GenerateMeshSecret = false
	require.ErrorContains(t, reconciler.check(t.Context()), `key "secret" of the Secret system/mesh`)
	assert.True(t, reconciler.Secret().Empty())
	assert.NotNil(t, reconciler.certificate.Load(), "the webhook does not wait for it")
}
