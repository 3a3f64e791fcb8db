//go:build e2e

package kube

import (
	"context"
	"encoding/base64"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/webhook"
)

// throughMesh checks that a pod runs, and did not need a rescue for that.
func (n *tenant) throughMesh(name string, app image) {
	n.t.Helper()
	pod := n.running(name, "")
	assert.Equal(n.t, app.rewritten(), pod.Spec.Containers[0].Image)
	assert.Empty(n.t, pod.Annotations[webhook.RescuesAnnotation])
}

func TestPullSecrets(t *testing.T) {
	c := testbed(t)
	first, second := c.newCredential(t), c.newCredential(t)
	app := c.newPrivateImage(t, first)
	shop, lab := c.newTenant(t, "2"), c.newTenant(t, "2")

	secret := shop.pullSecret("login", first.dockerConfig("https://"+privateRegistry+"/team"))
	shop.pod("app", spec(app.name, "node1", "login"))
	shop.throughMesh("app", app)

	// Another namespace has another credential for the same repository, from its service account,
	// under a wildcard, and beside one that is wrong.
	lab.pullSecret("account", []byte(strings.Replace(string(second.dockerConfig("*.test:5000")), `{"auths": {`,
		`{"auths": {"`+privateRegistry+`": {"username": "stale", "password": "stale"}, `, 1)))
	lab.kubectl("patch", "serviceaccount", "default", "-p", `{"imagePullSecrets": [{"name": "account"}]}`)
	eventually(t, waitTimeout, func(context.Context) error {
		return expect(len(lab.pod("dry-run", spec(app.name, ""), client.DryRunAll).Spec.ImagePullSecrets) == 2, "the account's secret gets no companion")
	})
	lab.pod("app", spec(app.name, "node2"))
	lab.throughMesh("app", app)

	shop.pullSecret("broken", []byte(`{"auths": {"registry.test": {"auth": "not base64!"}}}`))
	assert.Equal(t, app.name, shop.pod("broken", spec(app.name, "node1", "broken")).Spec.Containers[0].Image)
	c.awaitEvent(t, shop.name, "broken", "UnreadablePullSecret", "broken")
	c.awaitCached(t, app, c.pinnedWith(2))

	awaitLoans := func(count int) {
		eventually(t, waitTimeout, func(context.Context) error {
			log, err := run("kubectl", "logs", "-n", system, "-l", "app.kubernetes.io/component=controller", "--tail=-1")
			used := strings.Count(log, `"prefetched an image" namespace=`+shop.name+" image="+app.byDigest())
			return errors.Join(err, expect(used >= count, "%d credentials were used", used))
		})
	}
	awaitLoans(1)
	// No pod pulls with the new credential while the registry is up.
	rotated := c.newCredential(t)
	secret.Data[corev1.DockerConfigJsonKey] = rotated.dockerConfig(privateRegistry)
	require.NoError(t, c.Update(t.Context(), secret))
	awaitCompanion := func(want ...credential) {
		eventually(t, waitTimeout, func(ctx context.Context) error {
			var companion corev1.Secret
			err := c.Get(ctx, shop.key("kuik-mesh-login"), &companion)
			config := string(companion.Data[corev1.DockerConfigJsonKey])
			for _, wanted := range want {
				encoded := base64.StdEncoding.EncodeToString([]byte(wanted.user + ":" + wanted.password))
				err = errors.Join(err, expect(strings.Contains(config, encoded), "the companion lacks %s", wanted.user))
			}
			count := strings.Count(config, `"auth"`)
			return errors.Join(err, expect(count == len(want), "the companion has %d credentials", count))
		})
	}
	awaitLoans(2)
	awaitCompanion(rotated)
	unconfirmed := c.newCredential(t)
	c.stopRegistry(t)
	shop.pod("later", spec(app.name, "node4", "login"))
	shop.throughMesh("later", app)

	// The registry cannot confirm a credential that arrives during the outage, so the one before it has to stay.
	secret.Data[corev1.DockerConfigJsonKey] = unconfirmed.dockerConfig(privateRegistry)
	require.NoError(t, c.Update(t.Context(), secret))
	awaitCompanion(rotated, unconfirmed)
	shop.pod("rotated", spec(app.name, "node3", "login"))
	shop.throughMesh("rotated", app)

	lab.pullSecret("new", unconfirmed.dockerConfig(privateRegistry))
	lab.pod("refused", spec(app.name, "node3", "new"))
	c.awaitEvent(t, lab.name, "refused", "Failed", "a private image needs a credential that the registry has accepted before")

	require.NoError(t, c.Delete(t.Context(), secret))
	shop.kubectl("wait", "--for=delete", "secret/kuik-mesh-login", "--timeout=1m")
}
