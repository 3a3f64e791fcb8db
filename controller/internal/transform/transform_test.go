package transform

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

func strip[Object any](t *testing.T, object Object) Object {
	_, err := Strip(object)
	require.NoError(t, err)
	return object
}

func TestAPodKeepsOnlyWhatTheControllerReads(t *testing.T) {
	want := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "p", ResourceVersion: "7", Labels: map[string]string{"kuik-mesh.io/cache": "ignore"}},
		Spec: corev1.PodSpec{
			NodeName: "node1", ImagePullSecrets: []corev1.LocalObjectReference{{Name: "regcred"}},
			InitContainers: []corev1.Container{}, Containers: []corev1.Container{{Name: "app", Image: "nginx"}},
			Volumes: []corev1.Volume{{Name: "model", VolumeSource: corev1.VolumeSource{Image: &corev1.ImageVolumeSource{Reference: "data"}}}},
		},
		Status: corev1.PodStatus{
			InitContainerStatuses: []corev1.ContainerStatus{}, ContainerStatuses: []corev1.ContainerStatus{{Name: "app", ImageID: "id"}},
		},
	}
	pod := want.DeepCopy()
	pod.Labels["app"] = "shop"
	pod.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: "kubectl"}}
	pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "PASSWORD"}}
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "tmp"})
	pod.Status.ContainerStatuses[0].State.Running = &corev1.ContainerStateRunning{}
	assert.Equal(t, want, strip(t, pod))
	assert.Equal(t, want, strip(t, pod), "a listed object is stripped twice")
}

func TestPodsShareWhatTheyHaveInCommonAndNothingElse(t *testing.T) {
	transformer := New()
	cached := func(name, imageID string) *corev1.Pod {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), ResourceVersion: name},
			Spec:       corev1.PodSpec{NodeName: name, Containers: []corev1.Container{{Name: "app", Image: "nginx"}}},
			Status:     corev1.PodStatus{StartTime: new(metav1.Unix(int64(len(name)), 0)), ContainerStatuses: []corev1.ContainerStatus{{ImageID: imageID}}},
		}
		want := strip(t, pod.DeepCopy())
		_, err := transformer.Transform(pod)
		require.NoError(t, err)
		assert.Equal(t, want, pod)
		return pod
	}
	first, second, other := cached("first", "id"), cached("second", "id"), cached("other", "another id")
	assert.Same(t, &first.Spec.Containers[0], &second.Spec.Containers[0])
	assert.NotSame(t, &first.Status.ContainerStatuses[0], &other.Status.ContainerStatuses[0])
}

func TestAnObjectThatHadAnnotationsStillHasOne(t *testing.T) {
	assert.Empty(t, strip(t, &corev1.Pod{}).Annotations)
	annotated := strip(t, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{"other": "large"}}})
	assert.Len(t, annotated.Annotations, 1)
	assert.NotContains(t, annotated.Annotations, "other")
}

func TestOnlyPullSecretsKeepTheirData(t *testing.T) {
	for kind, kept := range map[corev1.SecretType]bool{
		corev1.SecretTypeDockerConfigJson: true, corev1.SecretTypeDockercfg: true, corev1.SecretTypeSSHAuth: false,
	} {
		secret := strip(t, &corev1.Secret{Type: kind, Data: map[string][]byte{"key": nil}})
		assert.Equal(t, kept, secret.Data != nil, kind)
	}
}

func TestTheInformerListsInPagesAndStripsEach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		informer := New().NewInformer(&cache.ListWatch{
			ListWithContextFunc: func(_ context.Context, options metav1.ListOptions) (runtime.Object, error) {
				assert.Empty(t, options.ResourceVersion)
				assert.EqualValues(t, pageSize, options.Limit)
				pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "pod-" + options.Continue}, Spec: corev1.PodSpec{Hostname: "unused"}}
				page := &corev1.PodList{Items: []corev1.Pod{pod}}
				if options.Continue == "" {
					page.Continue = "second"
				}
				return page, nil
			},
			WatchFuncWithContext: func(_ context.Context, options metav1.ListOptions) (watch.Interface, error) {
				if options.SendInitialEvents != nil {
					return nil, errors.New("this API server has no streaming lists")
				}
				return watch.NewFake(), nil
			},
		}, &corev1.Pod{}, 0, nil)
		go informer.RunWithContext(t.Context())
		require.True(t, cache.WaitForCacheSync(t.Context().Done(), informer.HasSynced))
		require.Len(t, informer.GetStore().List(), 2)
		for _, pod := range informer.GetStore().List() {
			assert.Empty(t, pod.(*corev1.Pod).Spec.Hostname)
		}
	})
}
