package webhook

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// checks is the part of the fake cluster that may keep a pod from the mesh: dry runs and exclusions.
type checks struct {
	refusal  error
	dryRuns  []Trial
	excluded map[string]string
	restored []string
}

func (d *checks) Admits(_ context.Context, pods Trial) error {
	d.dryRuns = append(d.dryRuns, pods)
	return d.refusal
}

func (d *checks) RepositoryBypass(repository ref.Repository, _ bool) string {
	return d.excluded[repository.Registry]
}

func (d *checks) NodeBypass(node string) string { return d.excluded[node] }

func (d *checks) Restore(_ context.Context, namespace, pod string) error {
	d.restored = append(d.restored, namespace+"/"+pod)
	return nil
}

func TestThePodInTheDryRunIsThePodThatIsAdmitted(t *testing.T) {
	c := newCluster()
	pod := podOf("nginx", "reg.example/kuik:v1")
	c.settings.DryRun, c.settings.ImageVolumes = true, true
	pod.Spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: "regcred"}}
	pod.Spec.InitContainers = []corev1.Container{{Name: "first", Image: "busybox"}}
	volume := corev1.VolumeSource{Image: &corev1.ImageVolumeSource{Reference: "data"}}
	pod.Spec.Volumes = []corev1.Volume{{Name: "first", VolumeSource: volume}}
	admitted := c.create(t, pod)
	require.Len(t, c.dryRuns, 1)
	pods := c.dryRuns[0]
	assert.Equal(t, admitted.Spec, pods.Rewritten.Spec)
	assert.Equal(t, ReadOriginals(admitted.Annotations), ReadOriginals(pods.Rewritten.Annotations))
	assert.Equal(t, pod.Spec, pods.Unchanged.Spec)

	c.create(t, admitted)
	request := creation(t, pods.Unchanged)
	request.DryRun = new(true)
	_, response := c.send(t, request)
	assert.Empty(t, response.Patch)
	assert.Len(t, c.dryRuns, 1, "neither a second call nor the dry run itself makes another dry run")
}

func TestAPodThatAPolicyWouldRefuseKeepsItsNames(t *testing.T) {
	c := newCluster()
	pod := podOf("nginx")
	c.settings.DryRun = true
	c.refusal = errors.New("no localhost,\nplease")
	pod.Spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: "regcred"}}
	text, response := c.send(t, creation(t, pod))
	admitted := decode(t, text)
	assert.Equal(t, pod.Spec, admitted.Spec)
	assert.Equal(t, map[string]string{NotRewrittenAnnotation: c.refusal.Error()}, admitted.Annotations)
	assert.Contains(t, response.Warnings[0], "no localhost, please", "the API server drops a warning of several lines")

	assert.Equal(t, "redis", c.update(t, admitted, "", setImage("redis")).Spec.Containers[0].Image)
	debugged := c.update(t, admitted, "ephemeralcontainers", func(pod *corev1.Pod) {
		debug := corev1.EphemeralContainerCommon{Name: "debug", Image: "nginx"}
		pod.Spec.EphemeralContainers = []corev1.EphemeralContainer{{EphemeralContainerCommon: debug}}
	})
	assert.Equal(t, "nginx", debugged.Spec.EphemeralContainers[0].Image)
	assert.Equal(t, nginx, c.dryRuns[2].Rewritten.Spec.Containers[1].Image)

	c.refusal = nil
	assert.NotContains(t, c.create(t, admitted).Annotations, NotRewrittenAnnotation)
}

func TestExclusions(t *testing.T) {
	c := newCluster()
	c.excluded = map[string]string{"far.example": "peers cannot"}
	pod := c.create(t, podOf("far.example/app", "nginx"))
	assert.Equal(t, "far.example/app", pod.Spec.Containers[0].Image)
	assert.Equal(t, nginx, pod.Spec.Containers[1].Image)
	assert.Equal(t, "peers cannot", pod.Annotations[NotRewrittenAnnotation])

	c.excluded["node1"] = "its runtime cannot"
	assert.Equal(t, "nginx", c.create(t, podOf("nginx")).Spec.Containers[0].Image)
	for _, node := range []string{"node1", "node2"} {
		assert.Empty(t, c.review(t, "Binding", encode(t, corev1.Binding{Target: corev1.ObjectReference{Name: node}})))
	}
	assert.Equal(t, []string{"shop/name"}, c.restored)
}

// review returns the patch for the creation of something other than a pod.
func (c *cluster) review(t *testing.T, kind string, object []byte) []byte {
	review := admissionv1.AdmissionReview{Request: &admissionv1.AdmissionRequest{
		Kind: metav1.GroupVersionKind{Kind: kind}, Operation: admissionv1.Create,
		Namespace: "shop", Name: "name", Object: runtime.RawExtension{Raw: object},
	}}
	recorder := httptest.NewRecorder()
	c.handler(t).ServeHTTP(recorder, httptest.NewRequest(http.MethodPost, "/", bytes.NewReader(encode(t, review))))
	require.NoError(t, json.Unmarshal(recorder.Body.Bytes(), &review))
	require.True(t, review.Response.Allowed)
	return review.Response.Patch
}

func TestANewNodeIsTaintedOnce(t *testing.T) {
	c := newCluster()
	for _, others := range [][]corev1.Taint{nil, {{Key: "gpu"}}} {
		text := encode(t, corev1.Node{Spec: corev1.NodeSpec{Taints: others}})
		for range 2 {
			text = apply(t, text, c.review(t, "Node", text))
		}
		var node corev1.Node
		require.NoError(t, json.Unmarshal(text, &node))
		assert.Equal(t, append(others, corev1.Taint{Key: StartupTaint, Effect: corev1.TaintEffectNoSchedule}), node.Spec.Taints)
	}
}

func TestPodsOfKuikV1(t *testing.T) {
	const original, v1Name = "reg.example:5000/app:v1", endpoint + "/reg.example-5000/app:v1"
	c := newCluster()
	pod := podOf(v1Name, endpoint+"/nginx")
	pod.Spec.Containers[1].Name = strings.Repeat("a", 64)
	pod.Annotations = map[string]string{"original-image-c0": original, "original-image-0098ba824b5c16427bd7a1122a5a442a25ec644d": "nginx"}

	copied := c.create(t, pod)
	assert.Equal(t, endpoint+"/reg.example__5000/app:v1", copied.Spec.Containers[0].Image)
	assert.Equal(t, nginx, copied.Spec.Containers[1].Image)
	assert.Equal(t, original, ReadOriginals(copied.Annotations)["c0"])

	assert.Equal(t, pod.Spec, c.update(t, pod, "", setImage(original)).Spec, "applying its manifest again restarts nothing")
	failedOver := c.update(t, pod, "", func(edited *corev1.Pod) {
		patch := MovePatch(pod, []Move{{Container: "c0", To: SourceUpstream, Original: original}}, pod.CreationTimestamp.Time)
		*edited = *decode(t, apply(t, encode(t, pod), patch))
	})
	assert.Equal(t, original, failedOver.Spec.Containers[0].Image)

	c.settings.KuikV1Names = true
	assert.Equal(t, "reg.site-2/app", c.create(t, podOf("reg.site-2/app")).Spec.Containers[0].Image, "peers would read a port in it")
}
