//go:build e2e

package kube

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const factorAnnotation = "kuik-mesh.io/replication-factor"

// tenant is a namespace that lasts for one test.
type tenant struct {
	*cluster
	t    testing.TB
	name string
}

// newTenant makes a namespace with a replication factor, unless that is empty.
func (c *cluster) newTenant(t testing.TB, factor string) *tenant {
	t.Helper()
	return c.namedTenant(t, "e2e-"+unique(), factor)
}

func (c *cluster) namedTenant(t testing.TB, name, factor string) *tenant {
	t.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}
	if factor != "" {
		namespace.Annotations = map[string]string{factorAnnotation: factor}
	}
	require.NoError(t, c.Create(t.Context(), namespace))
	t.Cleanup(func() {
		if !t.Failed() {
			require.NoError(t, client.IgnoreNotFound(c.Delete(context.Background(), namespace)))
		}
	})
	n := &tenant{c, t, namespace.Name}
	eventually(t, waitTimeout, func(ctx context.Context) error { return c.Get(ctx, n.key("default"), &corev1.ServiceAccount{}) })
	return n
}

func (n *tenant) key(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: n.name, Name: name}
}

func (n *tenant) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: n.name, Name: name}
}

func (n *tenant) kubectl(words ...string) string {
	n.t.Helper()
	return must(n.t, append([]string{"kubectl", "-n", n.name}, words...)...)
}

// spec always pulls, so that a node's own copy proves nothing.
func spec(image, node string, secrets ...string) corev1.PodSpec {
	s := corev1.PodSpec{
		NodeName: node, TerminationGracePeriodSeconds: new(int64(0)), AutomountServiceAccountToken: new(false),
		Containers: []corev1.Container{{Name: "app", Image: image, ImagePullPolicy: corev1.PullAlways}},
	}
	for _, name := range secrets {
		s.ImagePullSecrets = append(s.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
	}
	return s
}

// pod creates one, and returns it as it was admitted.
func (n *tenant) pod(name string, spec corev1.PodSpec, options ...client.CreateOption) *corev1.Pod {
	n.t.Helper()
	pod := &corev1.Pod{ObjectMeta: n.meta(name), Spec: spec}
	require.NoError(n.t, n.Create(n.t.Context(), pod, options...))
	return pod
}

// admitted returns the name that an image gets, without making a pod.
func (n *tenant) admitted(image string) string {
	n.t.Helper()
	return n.pod("dry-run", spec(image, ""), client.DryRunAll).Spec.Containers[0].Image
}

func (n *tenant) deployment(name string, replicas int32, spec corev1.PodSpec) {
	n.t.Helper()
	labels := map[string]string{"app": name}
	require.NoError(n.t, n.Create(n.t.Context(), &appsv1.Deployment{ObjectMeta: n.meta(name), Spec: appsv1.DeploymentSpec{
		Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: spec},
	}}))
}

func (n *tenant) pullSecret(name string, config []byte) *corev1.Secret {
	n.t.Helper()
	secret := &corev1.Secret{ObjectMeta: n.meta(name), Type: corev1.SecretTypeDockerConfigJson, Data: map[string][]byte{corev1.DockerConfigJsonKey: config}}
	require.NoError(n.t, n.Create(n.t.Context(), secret))
	return secret
}

// running waits for a ready pod whose name begins with prefix, on node if that is not empty.
func (n *tenant) running(prefix, node string) *corev1.Pod {
	n.t.Helper()
	pod, _ := n.runningWithin(waitTimeout, prefix, node)
	return pod
}

func (n *tenant) runningWithin(limit time.Duration, prefix, node string) (*corev1.Pod, time.Duration) {
	n.t.Helper()
	var found *corev1.Pod
	took := eventually(n.t, limit, func(ctx context.Context) error {
		var pods corev1.PodList
		err := n.List(ctx, &pods, client.InNamespace(n.name))
		for _, pod := range pods.Items {
			if strings.HasPrefix(pod.Name, prefix) && (node == "" || pod.Spec.NodeName == node) && isReady(&pod) {
				found = &pod
			}
		}
		return errors.Join(err, expect(found != nil, "no pod %s/%s runs", n.name, prefix))
	})
	return found, took
}

// untouched checks that a pod still runs the very container that it did.
func (n *tenant) untouched(before *corev1.Pod) {
	n.t.Helper()
	var now corev1.Pod
	require.NoError(n.t, n.Get(n.t.Context(), n.key(before.Name), &now))
	require.Equal(n.t, before.Spec.Containers[0].Image, now.Spec.Containers[0].Image)
	require.Equal(n.t, before.Status.ContainerStatuses[0].ContainerID, now.Status.ContainerStatuses[0].ContainerID)
	require.Zero(n.t, now.Status.ContainerStatuses[0].RestartCount)
	require.NotNil(n.t, now.Status.ContainerStatuses[0].State.Running)
}

// awaitEvent waits for an Event about the named object.
func (c *cluster) awaitEvent(t testing.TB, namespace, about, reason, text string) corev1.Event {
	t.Helper()
	var found corev1.Event
	eventually(t, waitTimeout, func(ctx context.Context) error {
		var events corev1.EventList
		err := c.List(ctx, &events, client.InNamespace(namespace), client.MatchingFields{"involvedObject.name": about, "reason": reason})
		i := slices.IndexFunc(events.Items, func(e corev1.Event) bool { return strings.Contains(e.Message, text) })
		if i >= 0 {
			found = events.Items[i]
		}
		return errors.Join(err, expect(i >= 0, "%s has no Event %s that says %q", about, reason, text))
	})
	return found
}
