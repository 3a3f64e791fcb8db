package usage

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/transform"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const app = "reg.example/app"

func latest(images api.Images) *peers.LatestInventory {
	var inventory peers.LatestInventory
	inventory.Store(peers.NewInventory(images, api.Status{}))
	return &inventory
}

// demandsOf passes objects through the same transform as the controller's cache.
func demandsOf(t *testing.T, objects ...client.Object) []Demand {
	demands := Demands{
		Index: &Index{}, Settings: fixture.Settings(t, "ignoredImages: [ignored]"),
		Inventory: latest(api.Images{Images: []api.Image{{Name: app + ":v0", Digest: fixture.Digest("b")}}}),
		Cache: fixture.Cluster(t, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}}, &corev1.ServiceAccount{
			ObjectMeta:       metav1.ObjectMeta{Namespace: "shop", Name: "default"},
			ImagePullSecrets: []corev1.LocalObjectReference{{Name: "regcred"}},
		}),
	}
	for _, object := range objects {
		_, err := transform.Strip(object)
		require.NoError(t, err)
		demands.Index.Update(nil, object)
	}
	all, err := demands.All(t.Context())
	require.NoError(t, err)
	return all
}

func TestTheRunningDigest(t *testing.T) {
	a, b := "@"+fixture.Digest("a"), "@"+fixture.Digest("b")
	for _, tc := range []struct{ image, imageID, want string }{
		{app + ":v1", "", app + ":v1"},
		{app, "", app + ":latest"},
		{app + ":v1", app + a, app + a},
		{app + ":v1", "docker-pullable://" + app + a, app + a},
		{fixture.Endpoint + "/" + app + ":v1", fixture.Endpoint + "/" + app + a, app + a},
		{app + ":v1", "other.example/copy" + a, app + ":v1"},
		{app + ":v1", "other.example/copy" + b, app + b},
		{app + ":v1", fixture.Digest("a"), app + ":v1"},
		{app + b, app + a, app + b},
	} {
		demands := demandsOf(t, fixture.Pod("p", tc.image, tc.imageID))
		require.Len(t, demands, 1)
		assert.Equal(t, tc.want, peers.ImageName(demands[0].Image), "%+v", tc)
	}
}

func TestWhatMakesADemand(t *testing.T) {
	pod := func(edit func(*corev1.Pod)) *corev1.Pod {
		pod := fixture.Pod("p", app, "")
		edit(pod)
		return pod
	}
	meta := metav1.ObjectMeta{Namespace: "shop"}
	template := corev1.PodTemplateSpec{Spec: fixture.Pod("p", app, "").Spec}
	job := batchv1.JobTemplateSpec{Spec: batchv1.JobSpec{Template: template}}
	for _, workload := range []client.Object{
		&appsv1.Deployment{ObjectMeta: meta, Spec: appsv1.DeploymentSpec{Replicas: new(int32(0)), Template: template}},
		&appsv1.StatefulSet{ObjectMeta: meta, Spec: appsv1.StatefulSetSpec{Template: template}},
		&appsv1.DaemonSet{ObjectMeta: meta, Spec: appsv1.DaemonSetSpec{Template: template}},
		&appsv1.ReplicaSet{ObjectMeta: meta, Spec: appsv1.ReplicaSetSpec{Replicas: new(int32(0)), Template: template}},
		&batchv1.Job{ObjectMeta: meta, Spec: batchv1.JobSpec{Template: template}},
		&batchv1.CronJob{ObjectMeta: meta, Spec: batchv1.CronJobSpec{JobTemplate: job}},
	} {
		want := []Demand{{Namespace: "shop", Image: fixture.Image(t, app+":latest"), Secrets: []string{"regcred"}}}
		assert.Equal(t, want, demandsOf(t, workload), "%T", workload)
	}
	meta.OwnerReferences = []metav1.OwnerReference{{Controller: new(true)}}
	assert.Empty(t, demandsOf(t,
		&appsv1.ReplicaSet{ObjectMeta: meta, Spec: appsv1.ReplicaSetSpec{Replicas: new(int32(0)), Template: template}},
		&batchv1.Job{ObjectMeta: meta, Spec: batchv1.JobSpec{Template: template},
			Status: batchv1.JobStatus{Conditions: []batchv1.JobCondition{{Type: batchv1.JobComplete, Status: corev1.ConditionTrue}}}},
		pod(func(p *corev1.Pod) { p.Status.Phase = corev1.PodSucceeded }),
		pod(func(p *corev1.Pod) { p.Labels = map[string]string{"kuik-mesh.io/cache": "ignore"} }),
		pod(func(p *corev1.Pod) { p.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "x"} }),
		pod(func(p *corev1.Pod) { p.Spec.Containers[0].ImagePullPolicy = corev1.PullNever }),
		pod(func(p *corev1.Pod) { p.Spec.Containers[0].Image = "reg.example/ignored" }),
	))
	starting := demandsOf(t, fixture.Pod("a", fixture.Endpoint+"/"+app, ""), fixture.Pod("b", fixture.Endpoint+"/"+app, ""))
	require.Len(t, starting, 1)
	assert.True(t, starting[0].Pulling)
	assert.Equal(t, 2, starting[0].Pods)
}

func TestIndexDependsOnlyOnWhatExists(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 5))
	var followed, rebuilt Index
	pods := map[string]*corev1.Pod{}
	for range 2000 {
		pod := fixture.Pod(fmt.Sprint(random.IntN(20)), fmt.Sprint("app:", random.IntN(4)), fmt.Sprint(random.IntN(2)))
		switch old := pods[pod.Name]; {
		case old == nil:
			followed.Update(nil, pod)
		case random.IntN(3) == 0:
			followed.Update(old, nil)
			delete(pods, pod.Name)
			continue
		default:
			followed.Update(old, pod)
		}
		pods[pod.Name] = pod
	}
	for _, pod := range pods {
		rebuilt.Update(nil, pod)
	}
	require.NotEmpty(t, pods)
	assert.Equal(t, rebuilt.namespaces, followed.namespaces)
}

func TestAPodOfKuikV1PinsItsOriginalNameAndNotItsDigest(t *testing.T) {
	const rewritten = fixture.Endpoint + "/" + app
	pod := fixture.Pod("p", rewritten+":v1", rewritten+"@"+fixture.Digest("a"))
	pod.Annotations = map[string]string{"original-image-app": app + ":v1"}
	demands := demandsOf(t, pod)
	require.Len(t, demands, 1)
	assert.Equal(t, app+":v1", peers.ImageName(demands[0].Image))
	assert.Equal(t, rewritten+":v1", pod.Spec.Containers[0].Image, "the cached pod was changed")
}
