//go:build e2e

package kube

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

func TestEarlierRevisionsStayPinnedAndRollBackWithoutUpstream(t *testing.T) {
	c := testbed(t)
	t.Parallel()
	n := c.newTenant(t, "1")
	n.kubectl("annotate", "namespace", n.name, "kuik-mesh.io/keep-revisions=1")
	for _, kind := range []string{"deployment", "statefulset", "daemonset"} {
		oldest, previous, newest := c.newImage(t), c.newImage(t), c.newImage(t)
		name := kind + "/" + kind
		rolledOut := func() { n.kubectl("rollout", "status", name, "--timeout=90s") }
		require.NoError(t, c.Create(t.Context(), workloadOf(kind, n.meta(kind), spec(oldest.name, "node1"))))
		rolledOut()
		for _, next := range []image{previous, newest} {
			n.kubectl("set", "image", name, "app="+next.name)
			rolledOut()
		}
		c.awaitCached(t, oldest, func(s cachedStatus) bool { return s.ExpiresAt != nil })
		c.awaitCached(t, previous, func(s cachedStatus) bool { return s.Pods == 0 && c.pinnedWith(1)(s) })

		c.control(t, "exec", "cp", "crane", "delete", previous.byDigest())
		n.kubectl("rollout", "undo", name)
		rolledOut()
		cached := c.awaitCached(t, previous, func(s cachedStatus) bool { return s.Pods == 1 })
		assert.Nil(t, cached.Status.ExpiresAt)
		c.awaitCached(t, newest, func(s cachedStatus) bool { return s.Pods == 0 && c.pinnedWith(1)(s) })
	}
}

// workloadOf returns a workload with one pod.
func workloadOf(kind string, meta metav1.ObjectMeta, pod corev1.PodSpec) client.Object {
	selector := &metav1.LabelSelector{MatchLabels: map[string]string{"app": meta.Name}}
	template := corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: selector.MatchLabels}, Spec: pod}
	switch kind {
	case "deployment":
		return &appsv1.Deployment{ObjectMeta: meta, Spec: appsv1.DeploymentSpec{Selector: selector, Template: template}}
	case "statefulset":
		return &appsv1.StatefulSet{ObjectMeta: meta, Spec: appsv1.StatefulSetSpec{Selector: selector, Template: template}}
	default:
		return &appsv1.DaemonSet{ObjectMeta: meta, Spec: appsv1.DaemonSetSpec{Selector: selector, Template: template}}
	}
}
