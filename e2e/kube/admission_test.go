//go:build e2e

package kube

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/webhook"
)

func TestAdmission(t *testing.T) {
	c := anyCluster(t)
	app := c.newImage(t)

	t.Run("init containers, digests and Always go through the mesh", func(t *testing.T) {
		n, s := c.newTenant(t, ""), spec(app.byDigest(), "")
		s.InitContainers = []corev1.Container{{Name: "init", Image: app.name, Command: []string{"sleep", "0"}}}
		n.pod("app", s)
		pod := n.running("app", "")
		assert.Equal(t, app.rewritten(), pod.Spec.InitContainers[0].Image)
		assert.True(t, strings.HasPrefix(pod.Spec.Containers[0].Image, endpoint))
		assert.Equal(t, webhook.Originals{"init": app.name, "app": app.byDigest()}, webhook.ReadOriginals(pod.Annotations))
		c.awaitCached(t, app, c.pinnedWith(3))
	})

	t.Run("kubectl debug is rewritten, and an operator's update changes nothing", func(t *testing.T) {
		n := c.newTenant(t, "")
		n.pod("app", spec(app.name, ""))
		pod := n.running("app", "")
		n.kubectl("set", "image", "pod/app", "app="+app.name)
		n.kubectl("debug", "app", "--image", app.name, "--profile", "general")
		eventually(t, waitTimeout, func(ctx context.Context) error {
			var now corev1.Pod
			err := c.Get(ctx, n.key("app"), &now)
			statuses := now.Status.EphemeralContainerStatuses
			return errors.Join(err, expect(len(statuses) == 1 && statuses[0].State.Running != nil && now.Spec.EphemeralContainers[0].Image == app.rewritten(),
				"the debug container is %+v", statuses))
		})
		n.untouched(pod)
	})

	t.Run("an image volume goes through the mesh on request", func(t *testing.T) {
		n, data, s := c.newTenant(t, "2"), c.pushBare(t, c.registry+"/data-"+unique()+":v1", credential{}), spec(app.name, c.nodes[0])
		s.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{Image: &corev1.ImageVolumeSource{Reference: data.name}}}}
		s.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}
		unasked := &corev1.Pod{ObjectMeta: n.meta("unasked"), Spec: *s.DeepCopy()}
		err := c.Create(t.Context(), unasked, client.DryRunAll)
		if c.dir == "" && (err != nil || unasked.Spec.Volumes[0].Image == nil) {
			t.Skip("this cluster has image volumes turned off")
		}
		require.NoError(t, err)
		assert.Equal(t, data.name, unasked.Spec.Volumes[0].Image.Reference)

		pod := &corev1.Pod{ObjectMeta: n.meta("app"), Spec: s}
		pod.Annotations = map[string]string{"kuik-mesh.io/image-volumes": "true"}
		require.NoError(t, c.Create(t.Context(), pod))
		assert.Equal(t, webhook.Originals{"app": app.name, "volume/data": data.name}, webhook.ReadOriginals(pod.Annotations))
		c.awaitEvent(t, n.name, "app", "Pulled", data.rewritten())
		c.awaitCached(t, data, c.pinnedWith(2))

		runtime := must(t, "kubectl", "get", "node", c.nodes[0], "-o", "jsonpath={.status.nodeInfo.containerRuntimeVersion}")
		if strings.HasPrefix(runtime, "containerd://1.") || strings.HasPrefix(runtime, "containerd://2.0.") {
			t.Logf("%s has pulled the volume, and cannot mount one", runtime)
			return
		}
		n.running("app", "")
		n.kubectl("exec", "app", "--", "sh", "-c", "test -s /data/noise")
	})

	t.Run("what is left alone", func(t *testing.T) {
		n := c.newTenant(t, "")
		for _, name := range []string{"Not/An:Image!", "reg.example/" + strings.Repeat("a", 235), c.image} {
			assert.Equal(t, name, n.admitted(name))
		}
		never := spec(app.name, "")
		never.Containers[0].ImagePullPolicy = corev1.PullNever
		labelled := &corev1.Pod{ObjectMeta: n.meta("labelled"), Spec: spec(app.name, "")}
		labelled.Labels = map[string]string{"kuik-mesh.io/cache": "ignore"}
		mirror := &corev1.Pod{ObjectMeta: n.meta("mirror"), Spec: spec(app.name, c.nodes[0])}
		mirror.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "hash"}
		for _, pod := range []*corev1.Pod{{ObjectMeta: n.meta("never"), Spec: never}, labelled, mirror} {
			require.NoError(t, c.Create(t.Context(), pod, client.DryRunAll))
			assert.Equal(t, app.name, pod.Spec.Containers[0].Image, pod.Name)
		}
	})

	t.Run("admissions are timed", func(t *testing.T) {
		fast, all := c.ownAdmissionCounts(t)
		assert.Positive(t, all)
		t.Logf("%.0f of %.0f admissions took under 5 ms", fast, all)
	})

	t.Run("opting out needs no redeploy", func(t *testing.T) {
		n, other := c.newTenant(t, ""), c.newTenant(t, "")
		becomes := func(n *tenant, image, want string) {
			t.Helper()
			eventually(t, waitTimeout, func(context.Context) error {
				return expect(n.admitted(image) == want, "%s does not become %s", image, want)
			})
		}
		n.kubectl("label", "namespace", n.name, "kube-image-keeper.enix.io/image-caching-policy=ignore")
		becomes(n, app.name, app.name)
		n.kubectl("label", "namespace", n.name, "kube-image-keeper.enix.io/image-caching-policy-")
		becomes(n, app.name, app.rewritten())

		pods := func() string {
			return must(t, "kubectl", "get", "pods", "-n", system, "-l", "app.kubernetes.io/component in (peer, controller)", "-o", "name")
		}
		before := pods()
		c.install(t, "--set", "ignoredImages={^docker.io/library/redis}", "--set", "ignoredNamespaces={"+other.name+"}")
		t.Cleanup(func() { c.install(t, "--reset-values") })
		becomes(n, "redis:7", "redis:7")
		becomes(other, "nginx", "nginx")
		assert.Equal(t, endpoint+"docker.io/library/nginx", n.admitted("nginx"))
		assert.Equal(t, before, pods())
	})
}
