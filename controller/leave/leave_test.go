package leave

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/bootstrap"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/pullsecrets"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

func TestRestore(t *testing.T) {
	const rewritten = fixture.Endpoint + "/docker.io/library/nginx"
	annotated := fixture.Pod("annotated", rewritten, "")
	annotated.Annotations = map[string]string{webhook.OriginalImagesAnnotation: `{"app": "nginx"}`}
	bare := fixture.Pod("bare", rewritten, "")
	done := fixture.Pod("done", rewritten, "")
	done.Status.Phase = corev1.PodSucceeded
	mounting := fixture.Pod("mounting", "redis", "")
	volume := corev1.VolumeSource{Image: &corev1.ImageVolumeSource{Reference: rewritten}}
	mounting.Spec.Volumes = []corev1.Volume{{Name: "model", VolumeSource: volume}}
	cluster := fixture.Cluster(t, annotated, bare, done, mounting, fixture.Pod("plain", "nginx", ""))

	dependents, err := Dependents(t.Context(), cluster, "", fixture.Endpoint)
	require.NoError(t, err)
	require.Len(t, dependents, 3)
	for _, dependent := range dependents {
		require.NoError(t, Restore(t.Context(), cluster, dependent, fixture.Endpoint))
	}
	for pod, want := range map[*corev1.Pod]string{annotated: "nginx", bare: "docker.io/library/nginx", done: rewritten} {
		require.NoError(t, cluster.Get(t.Context(), client.ObjectKeyFromObject(pod), pod))
		assert.Equal(t, want, pod.Spec.Containers[0].Image)
	}
	dependents, err = Dependents(t.Context(), cluster, "", fixture.Endpoint)
	require.NoError(t, err)
	assert.Equal(t, []Dependent{{Namespace: "shop", Name: "mounting", Volumes: []string{"model"}}}, dependents)
}

func TestOnlyOurSecretsAreDeleted(t *testing.T) {
	secret := func(namespace, name, label string) *corev1.Secret {
		return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: map[string]string{label: "true"}}}
	}
	cluster := fixture.Cluster(t,
		secret("shop", "derived", pullsecrets.Label), secret("system", "tls", bootstrap.GeneratedLabel), secret("system", "given", "other"))
	deleted, err := DeleteSecrets(t.Context(), cluster, "system")
	require.NoError(t, err)
	assert.Equal(t, 2, deleted)
	assert.NoError(t, cluster.Get(t.Context(), client.ObjectKey{Namespace: "system", Name: "given"}, &corev1.Secret{}))
}

func TestWipe(t *testing.T) {
	dir := t.TempDir()
	blob := filepath.Join(dir, "blobs", "a")
	require.NoError(t, os.MkdirAll(blob, 0o700))
	require.ErrorContains(t, Wipe(t.Context(), dir), "not a peer's data directory")

	require.NoError(t, os.WriteFile(filepath.Join(dir, formatFile), nil, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, identityFile), nil, 0o600))
	lock, err := os.Open(dir)
	require.NoError(t, err)
	require.NoError(t, syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorContains(t, Wipe(cancelled, dir), "a peer still uses")
	require.DirExists(t, blob)

	require.NoError(t, lock.Close())
	require.NoError(t, Wipe(t.Context(), dir))
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
	assert.NoError(t, Wipe(t.Context(), dir))
}
