package imageset

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/transform"
)

const prePullOn = "prePull: {enabled: true}\nownImage: reg.example/kuik:v1"

func (w *world) daemonSets() []appsv1.DaemonSet {
	var list appsv1.DaemonSetList
	require.NoError(w.t, w.List(w.t.Context(), &list))
	return list.Items
}

// schedule does the work of Kubernetes: of so many chosen nodes, those named run the pod. One called broken cannot pull tool.
func (w *world) schedule(chosen int32, nodes ...string) {
	ctx := w.t.Context()
	daemons := w.daemonSets()[0]
	daemons.Status.DesiredNumberScheduled = chosen
	require.NoError(w.t, w.Status().Update(ctx, &daemons))
	require.NoError(w.t, w.DeleteAllOf(ctx, &corev1.Pod{}, client.InNamespace("shop")))
	for _, node := range nodes {
		pod := &corev1.Pod{ObjectMeta: daemons.Spec.Template.ObjectMeta, Spec: daemons.Spec.Template.Spec}
		pod.Status.StartTime = new(metav1.Now())
		pod.Namespace, pod.Name, pod.Spec.NodeName = "shop", node, node
		for _, c := range pod.Spec.Containers {
			status := corev1.ContainerStatus{Name: c.Name, ImageID: "pulled"}
			if node == "broken" && c.Image == tool {
				status.ImageID, status.State.Waiting = "", &corev1.ContainerStateWaiting{Reason: "ErrImagePull", Message: "no space left"}
			}
			pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, status)
		}
		_, err := transform.Strip(pod)
		require.NoError(w.t, errors.Join(err, w.Create(ctx, pod)))
	}
}

func TestPrePull(t *testing.T) {
	pool := &v1alpha1.PrePull{NodeSelector: map[string]string{"pool": "gpu"}}
	inWorld(t, spec{Images: []string{app, tool}, PrePull: pool, Refresh: "1h"}, prePullOn, func(t *testing.T, w *world) {
		assert.Contains(t, conditionOf(w.settle(), "Ready"), "No node matches")
		pod := w.daemonSets()[0].Spec.Template.Spec
		assert.Equal(t, "1", w.daemonSets()[0].ResourceVersion, "images that arrive together make one rollout")
		assert.Equal(t, map[string]string{"pool": "gpu", corev1.LabelOSStable: "linux"}, pod.NodeSelector)
		images := []string{pod.InitContainers[0].Image, pod.Containers[0].Image, pod.Containers[1].Image}
		assert.Equal(t, []string{"reg.example/kuik:v1", app, tool}, images)
		assert.Equal(t, []corev1.Toleration{{Operator: "Exists"}}, pod.Tolerations)

		w.schedule(2, "n1")
		assert.Contains(t, conditionOf(w.settle(), "Ready"), "False PrePulling: "+app+" and 1 more: On 1 of 2 nodes.")
		w.raised()
		assert.Contains(t, conditionOf(w.advance(startTimeout), "Ready"),
			"False PrePullFailed: On 1 of 2 nodes the pod that pulls has not started")
		assert.Equal(t, []string{"PrePullFailed"}, w.raised())

		w.schedule(2, "n1", "broken")
		set := w.settle()
		assert.Contains(t, conditionOf(set, "PrePulled"), "False PrePullFailed: "+tool+": On broken: no space left.")
		assert.Equal(t, []any{2, 1, "1/2"}, []any{set.Status.Images[0].Nodes, set.Status.Images[1].Nodes, set.Status.Nodes})

		w.schedule(2, "n1", "n2")
		assert.Contains(t, conditionOf(w.settle(), "Ready"), "True")
		w.raised()
		w.with(func() { w.tags[app] = "c" })
		assert.Contains(t, conditionOf(w.advance(2*time.Hour), "Ready"), "False", "the pods have the old digest")
		assert.NotContains(t, w.raised(), "Ready")
		w.schedule(2, "n1", "n2")
		assert.Contains(t, conditionOf(w.settle(), "Ready"), "True")

		require.NoError(t, w.Delete(t.Context(), &w.daemonSets()[0]))
		w.settle()
		assert.Len(t, w.daemonSets(), 1)

		w.edit(func(s *spec) { s.PrePull = nil })
		assert.Empty(t, conditionOf(w.settle(), "PrePulled"))
		assert.Empty(t, w.daemonSets())
	})
}

func TestOnlyGoodImagesArePrePulled(t *testing.T) {
	images := []string{"silent.example/app", "reg.example/typo", app, tool}
	wanted := spec{Images: images, PrePull: &v1alpha1.PrePull{Tolerations: []corev1.Toleration{}}}
	inWorld(t, wanted, prePullOn+"\nnamespaceCaps: {bytes: 300}", func(t *testing.T, w *world) {
		w.advance(rolloutDelay + 6*time.Second)
		pod := w.daemonSets()[0].Spec.Template.Spec
		require.Len(t, pod.Containers, 1)
		assert.Equal(t, app, pod.Containers[0].Image)
		assert.Empty(t, pod.Tolerations)
	})
}

// forbidding is an API server with a policy against DaemonSets.
type forbidding struct {
	client.Client
	refusals atomic.Int32
	lifted   atomic.Bool
}

func (f *forbidding) Create(ctx context.Context, object client.Object, _ ...client.CreateOption) error {
	if f.lifted.Load() {
		return f.Client.Create(ctx, object)
	}
	f.refusals.Add(1)
	return errors.New("denied by policy")
}

func TestPrePullThatIsNotAllowedSaysSo(t *testing.T) {
	wanted := spec{Images: []string{app}, PrePull: &v1alpha1.PrePull{}}
	inWorld(t, wanted, "", func(t *testing.T, w *world) {
		assert.Contains(t, conditionOf(w.settle(), "Ready"), "False PrePullFailed: The operator has turned pre-pulling off")
	})
	inWorld(t, wanted, prePullOn, func(t *testing.T, w *world) {
		policy := &forbidding{Client: w.Client}
		w.Client = policy
		set := w.settle()
		assert.Contains(t, conditionOf(set, "Ready"), "denied by policy")
		assert.Contains(t, conditionOf(set, "Replicated"), "True")
		assert.EqualValues(t, 1, policy.refusals.Load(), "it is not tried on every pass")
		policy.lifted.Store(true)
		assert.Contains(t, conditionOf(w.advance(time.Minute), "Ready"), "True")
	})
}

func TestDaemonSetNamesAreValid(t *testing.T) {
	for _, name := range []string{"a", "a.b", strings.Repeat("a.", 120) + "a"} {
		assert.Empty(t, validation.IsDNS1123Label(daemonSetName(&v1alpha1.ImageSet{ObjectMeta: metav1.ObjectMeta{Name: name}})))
	}
}
