package pullsecrets

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

func pullSecret(name, auths string) *corev1.Secret {
	return &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: "uid"}, Type: corev1.SecretTypeDockerConfigJson,
		Data: map[string][]byte{corev1.DockerConfigJsonKey: []byte(`{"auths": {` + auths + `}}`)},
	}
}

func entry(key, user string) string {
	return `"` + key + `": {"username": "` + user + `", "password": "p"}`
}

// fakeUsage has pods that use the given repositories, and a default service account that has the secret regcred.
type fakeUsage struct{ need *webhook.SecretNeed }

func (u fakeUsage) RepositoriesUsing(string, string) []ref.Repository { return u.need.Repositories }
func (fakeUsage) SecretsOf(context.Context, *v1alpha1.ImageSet) []string {
	return []string{"missing", "regcred"}
}

func newManager(t *testing.T, objects ...client.Object) *Manager {
	cluster := fixture.Cluster(t, objects...)
	return &Manager{
		Cache: cluster, Live: cluster, Settings: fixture.Settings(t, "enabled: true"), Events: events.NewFakeRecorder(10),
		Usage: fakeUsage{&webhook.SecretNeed{}},
	}
}

func needOf(t *testing.T, secrets string, images ...string) webhook.SecretNeed {
	need := webhook.SecretNeed{Namespace: "shop", Secrets: strings.Fields(secrets)}
	for _, image := range images {
		need.Repositories = append(need.Repositories, fixture.Image(t, image).Repository)
	}
	return need
}

// users returns the user under each key of the secret that is derived from regcred, or nil if there is no such secret.
func users(t *testing.T, m *Manager) map[string]string {
	var derived corev1.Secret
	err := m.Live.Get(t.Context(), client.ObjectKey{Namespace: "shop", Name: "kuik-mesh-regcred"}, &derived)
	if apierrors.IsNotFound(err) {
		return nil
	}
	require.Equal(t, "regcred", derived.OwnerReferences[0].Name)
	var config struct {
		Auths map[string]struct{ Auth string }
	}
	require.NoError(t, json.Unmarshal(derived.Data[corev1.DockerConfigJsonKey], &config))
	found := map[string]string{}
	for key, value := range config.Auths {
		pair, err := base64.StdEncoding.DecodeString(value.Auth)
		require.NoError(t, err)
		found[strings.TrimPrefix(key, fixture.Endpoint+"/")] = strings.TrimSuffix(string(pair), ":p")
	}
	return found
}

func TestKeys(t *testing.T) {
	for _, tc := range []struct {
		name, auths, image string
		want               map[string]string
	}{
		{"host", entry("ghcr.io", "u"), "ghcr.io/a/b", map[string]string{"ghcr.io/": "u"}},
		{"port", entry("https://reg.example:5000", "u"), "reg.example:5000/a", map[string]string{"reg.example__5000/": "u"}},
		{"Docker Hub", entry("https://index.docker.io/v1/", "u"), "nginx", map[string]string{"docker.io/": "u"}},
		{"wildcard", entry("*.example", "u"), "eu.example/a", map[string]string{"eu.example/": "u"}},
		{"another host", entry("ghcr.io", "u"), "ghcr.io.example/a", map[string]string{}},
		{"another path", entry("ghcr.io/team", "u"), "ghcr.io/other/a", map[string]string{}},
		{
			"path and host", entry("ghcr.io/team", "t") + "," + entry("ghcr.io", "u"), "ghcr.io/team/a",
			map[string]string{"ghcr.io/": "u", "ghcr.io/team/a": "t"},
		},
		{
			"two for one host", entry("eu.example", "u") + "," + entry("*.example", "w"), "eu.example/a",
			map[string]string{"eu.example/": "u", "eu.example/?1": "w"},
		},
	} {
		m := newManager(t, pullSecret("regcred", tc.auths))
		names, err := m.Ensure(t.Context(), needOf(t, "regcred", tc.image))
		require.NoError(t, err)
		assert.Equal(t, []string{"kuik-mesh-regcred"}, names)
		assert.Equal(t, tc.want, users(t, m), tc.name)
	}
}

func TestDerivedSecretFollowsItsOriginal(t *testing.T) {
	m := newManager(t)
	rotate := func(auths string) {
		original := pullSecret("regcred", auths)
		if err := m.Live.Update(t.Context(), original); err != nil {
			require.NoError(t, m.Live.Create(t.Context(), original))
		}
		reconcileTwice(t, m, true)
	}
	need := needOf(t, "regcred", "a.example/x")
	names, err := m.Ensure(t.Context(), need)
	require.NoError(t, err)
	assert.Equal(t, []string{"kuik-mesh-regcred"}, names, "the secret may yet be made")

	m.Usage = fakeUsage{&need}
	rotate(entry("*.example", "first"))
	names, err = m.Ensure(t.Context(), needOf(t, "regcred kuik-mesh-regcred", "b.example/x"))
	require.NoError(t, err)
	assert.Empty(t, names)
	rotate(entry("*.example", "second"))
	assert.Equal(t, map[string]string{"a.example/": "second", "b.example/": "second"}, users(t, m))

	rotate(`"a.example": {"auth": "?"}`)
	assert.Equal(t, map[string]string{}, users(t, m))
	assert.Contains(t, <-m.Events.(*events.FakeRecorder).Events, "UnreadablePullSecret")

	m.Settings = fixture.Settings(t, "enabled: false")
	rotate(entry("a.example", "third"))
	assert.NotNil(t, users(t, m), "a pod still lists it")
	need.Repositories = nil
	rotate(entry("a.example", "third"))
	assert.Nil(t, users(t, m))
}

func TestWhereNoDerivedSecretCanBeMade(t *testing.T) {
	regcred := pullSecret("regcred", entry("ghcr.io", "u"))
	need := needOf(t, "regcred", "ghcr.io/a")

	_, err := newManager(t, regcred, pullSecret("kuik-mesh-regcred", "")).Ensure(t.Context(), need)
	require.ErrorContains(t, err, "another secret has that name")

	m := newManager(t, regcred)
	m.Live = interceptor.NewClient(m.Live.(client.WithWatch), interceptor.Funcs{
		Create: func(context.Context, client.WithWatch, client.Object, ...client.CreateOption) error {
			return errors.New("over quota")
		},
	})
	_, err = m.Ensure(t.Context(), need)
	require.ErrorContains(t, err, "over quota")

	m = newManager(t, regcred)
	need.DryRun = true
	_, err = m.Ensure(t.Context(), need)
	require.NoError(t, err)
	assert.Nil(t, users(t, m), "a dry run wrote")

	need.Fixed = true
	_, err = m.Ensure(t.Context(), need)
	require.ErrorContains(t, err, "recreate the pod")
	need.Repositories[0].Registry = "quay.io"
	_, err = m.Ensure(t.Context(), need)
	require.NoError(t, err, "the secret has nothing to do with this image")
}

func TestLongNamesStayValidAndDistinct(t *testing.T) {
	long := strings.Repeat("a.", 125)
	assert.Empty(t, validation.IsDNS1123Subdomain(derivedName(long+"x")))
	assert.NotEqual(t, derivedName(long+"x"), derivedName(long+"y"))
}

func TestCredentialsAreThoseThatMatchTheRepository(t *testing.T) {
	m := newManager(t, pullSecret("regcred", entry("ghcr.io", "u")+","+entry("quay.io", "other")))
	set := &v1alpha1.ImageSet{ObjectMeta: metav1.ObjectMeta{Namespace: "shop"}}
	repository := fixture.Image(t, "ghcr.io/a").Repository
	assert.Equal(t, []oci.Credential{{Username: "u", Password: "p"}}, m.ImageSetCredentials(t.Context(), set, repository))
	assert.Empty(t, m.Credentials(t.Context(), "other-namespace", []string{"regcred"}, repository))
}
