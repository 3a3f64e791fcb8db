//go:build e2e

package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
)

// BenchmarkTenThousandPods measures the controller's peak memory, from its
// start, and admission as it and the API server time it. The pods are real objects
// with a status, but no kubelet runs them.
func BenchmarkTenThousandPods(b *testing.B) {
	const pods, namespaces, images, admissions = 10_000, 50, 500, 2000
	c := testbed(b)
	var tenants []*tenant
	for range namespaces {
		tenants = append(tenants, c.newTenant(b, "2"))
	}
	var creators errgroup.Group
	creators.SetLimit(8)
	for i := range pods {
		creators.Go(func() error {
			pod := typicalPod(tenants[i%namespaces], fmt.Sprint("pod-", i), i%images)
			if err := c.Create(b.Context(), pod); err != nil {
				return err
			}
			pod.Status.Phase = corev1.PodRunning
			for _, container := range pod.Spec.Containers {
				pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, corev1.ContainerStatus{
					Name: container.Name, Image: container.Image, Ready: true, ContainerID: fmt.Sprintf("containerd://%064x", i),
					ImageID: fmt.Sprintf("%s@sha256:%064x", strings.TrimSuffix(container.Image, ":v1"), 1),
					State:   corev1.ContainerState{Running: &corev1.ContainerStateRunning{}},
				})
			}
			return c.Status().Update(b.Context(), pod)
		})
	}
	require.NoError(b, creators.Wait())
	must(b, "kubectl", "rollout", "restart", "-n", system, "deployment/kuik-mesh-controller")
	must(b, "kubectl", "rollout", "status", "-n", system, "deployment/kuik-mesh-controller", "--timeout=5m")
	c.awaitPollByNewLeader(b)
	eventually(b, waitTimeout, func(ctx context.Context) error {
		var list v1alpha1.CachedImageList
		err, counted := c.List(ctx, &list), 0
		for _, object := range list.Items {
			counted += object.Status.Pods
		}
		return errors.Join(err, expect(counted >= 2*pods, "the controller has counted %d containers", counted))
	})

	fastBefore, allBefore := admissionCounts(b)
	for b.Loop() {
		for range admissions {
			pod := typicalPod(tenants[0], "dry-run", 0)
			require.NoError(b, c.Create(b.Context(), pod, client.DryRunAll))
			require.Contains(b, pod.Spec.Containers[0].Image, endpoint)
		}
	}
	fast, all := admissionCounts(b)
	b.ReportMetric(100*(fast-fastBefore)/(all-allBefore), "%-in-5ms-at-apiserver")
	fast, all = c.ownAdmissionCounts(b)
	b.ReportMetric(100*fast/all, "%-in-5ms-at-controller")
	b.ReportMetric(c.controllerPeak(b), "peak-MiB")
}

// awaitPollByNewLeader waits until a current controller pod leads, and has polled the mesh: only a poll recreates a CachedImage.
func (c *cluster) awaitPollByNewLeader(b *testing.B) {
	var list v1alpha1.CachedImageList
	eventually(b, waitTimeout, func(ctx context.Context) error {
		var lease coordinationv1.Lease
		var leader corev1.Pod
		if err := c.Get(ctx, client.ObjectKey{Namespace: system, Name: "kuik-mesh-controller"}, &lease); err != nil {
			return err
		}
		name, _, _ := strings.Cut(*cmp.Or(lease.Spec.HolderIdentity, new("")), "_")
		err := errors.Join(c.Get(ctx, client.ObjectKey{Namespace: system, Name: name}, &leader), c.List(ctx, &list))
		return errors.Join(err, expect(leader.DeletionTimestamp == nil, "the old leader %s still leads", name),
			expect(len(list.Items) > 0, "there is no CachedImage"))
	})
	deleted := &list.Items[0]
	require.NoError(b, c.Delete(b.Context(), deleted))
	eventually(b, waitTimeout, func(ctx context.Context) error {
		return c.Get(ctx, client.ObjectKeyFromObject(deleted), &v1alpha1.CachedImage{})
	})
}

func typicalPod(n *tenant, name string, variant int) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: n.meta(name), Spec: spec(fmt.Sprintf("registry.test/bench/app-%d:v1", variant), "")}
	pod.Labels = map[string]string{"app": "shop", "version": "v1", "pod-template-hash": "5d9c7b8f6d"}
	pod.Annotations = map[string]string{"example.com/configuration": strings.Repeat("x", 1000)}
	pod.Spec.SchedulerName, pod.Spec.AutomountServiceAccountToken = "nobody", nil
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "sidecar", Image: "registry.test/bench/sidecar:v1"})
	for i := range 30 {
		container := &pod.Spec.Containers[i%2]
		container.Env = append(container.Env, corev1.EnvVar{Name: fmt.Sprint("SETTING_", i), Value: strings.Repeat("v", 40)})
	}
	return pod
}

// admissionCounts reads how many creations the API server saw the webhook answer within 5 ms, and in all.
func admissionCounts(b *testing.B) (fast, all float64) {
	metrics := must(b, "kubectl", "get", "--raw", "/metrics")
	bucket := func(bound string) float64 {
		return number(b, metrics, `apiserver_admission_webhook_admission_duration_seconds_bucket\{name="pods.kuik-mesh.io",operation="CREATE",rejected="false",type="admit",le="`+regexp.QuoteMeta(bound)+`"\} (\S+)`)
	}
	return bucket("0.005"), bucket("+Inf")
}

// ownAdmissionCounts is the same by the controllers' own clocks, since they started.
func (c *cluster) ownAdmissionCounts(t testing.TB) (fast, all float64) {
	pods, err := c.podsOf(t.Context(), "controller")
	require.NoError(t, err)
	for _, pod := range pods {
		metrics := must(t, "kubectl", "get", "--raw", "/api/v1/namespaces/"+system+"/pods/"+pod.Name+":8080/proxy/metrics")
		// The API server keeps its connection, so one controller pod may have had no request.
		if strings.Contains(metrics, "kuik_admission_duration_seconds_count") {
			fast += number(t, metrics, `kuik_admission_duration_seconds_bucket\{le="0.005"\} (\S+)`)
			all += number(t, metrics, `kuik_admission_duration_seconds_count (\S+)`)
		}
	}
	return fast, all
}

// controllerPeak returns the highest resident memory that either replica has had.
func (c *cluster) controllerPeak(b *testing.B) (mebibytes float64) {
	pods, err := c.podsOf(b.Context(), "controller")
	require.NoError(b, err)
	for _, pod := range pods {
		tasks := c.control(b, "exec", pod.Spec.NodeName, "ctr", "-n", "k8s.io", "tasks", "ls")
		pid := number(b, tasks, strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")+` +(\d+)`)
		status := c.control(b, "exec", pod.Spec.NodeName, "cat", fmt.Sprintf("/proc/%.0f/status", pid))
		mebibytes = max(mebibytes, number(b, status, `VmHWM:\s+(\d+)`)/1024)
	}
	return mebibytes
}

func number(b testing.TB, text, pattern string) float64 {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	require.NotNil(b, match, pattern)
	value, err := strconv.ParseFloat(match[1], 64)
	require.NoError(b, err)
	return value
}
