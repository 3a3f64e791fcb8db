package usage

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/transform"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// workload plays Kubernetes' controller for one workload of the namespace shop, whose revision N has the tag vN.
type workload struct {
	t    *testing.T
	kind string
	*Demands
	namespace corev1.Namespace
}

func newWorkload(t *testing.T, kind string, settings ...string) *workload {
	demands := &Demands{Index: &Index{}, Settings: fixture.Settings(t, settings...), Inventory: latest(api.Images{}), Cache: fixture.Cluster(t)}
	return &workload{t: t, kind: kind, Demands: demands, namespace: corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}}}
}

func tagOf(revision int) string { return fmt.Sprintf("%s:v%d", app, revision) }

func ranBy(revision int) string {
	return tagOf(revision) + "@" + fixture.Digest(strconv.Itoa(revision))
}

func (w *workload) stripped(object client.Object) client.Object {
	for range 2 { // as an informer that lists does
		_, err := transform.Strip(object)
		require.NoError(w.t, err)
	}
	return object
}

// revise adds a revision's object, and returns it with the labels of its pods.
func (w *workload) revise(revision int) (object client.Object, podLabels map[string]string) {
	hash := fmt.Sprint("hash", revision)
	template := corev1.PodTemplateSpec{Spec: fixture.Pod("", tagOf(revision), "").Spec}
	meta := metav1.ObjectMeta{Namespace: "shop", Name: "app-" + hash}
	meta.OwnerReferences = []metav1.OwnerReference{{Kind: w.kind, UID: "app", Controller: new(true)}}
	switch w.kind {
	case "Deployment":
		podLabels = map[string]string{appsv1.DefaultDeploymentUniqueLabelKey: hash}
		meta.Labels = podLabels
		meta.Annotations = map[string]string{transform.RevisionAnnotation: strconv.Itoa(revision)}
		object = &appsv1.ReplicaSet{ObjectMeta: meta, Spec: appsv1.ReplicaSetSpec{Replicas: new(int32(0)), Template: template}}
	case "DaemonSet":
		podLabels = map[string]string{appsv1.ControllerRevisionHashLabelKey: hash}
		meta.Labels = podLabels
	default:
		podLabels = map[string]string{appsv1.ControllerRevisionHashLabelKey: meta.Name}
	}
	if object == nil {
		stored := &appsv1.ControllerRevision{ObjectMeta: meta, Revision: int64(revision)}
		text, err := json.Marshal(template)
		require.NoError(w.t, err)
		stored.Data.Raw = fmt.Appendf(nil, `{"spec": {"template": %s}}`, text)
		object = stored
	}
	assert.True(w.t, w.Index.Update(nil, w.stripped(object)))
	return object, podLabels
}

// run adds a revision, whose one pod runs for a while.
func (w *workload) run(revision int) client.Object {
	object, labels := w.revise(revision)
	pod := fixture.Pod("p", fixture.Endpoint+"/"+tagOf(revision), fixture.Endpoint+"/"+app+"@"+fixture.Digest(strconv.Itoa(revision)))
	pod.Labels = labels
	w.Index.Update(nil, w.stripped(pod))
	w.Index.Update(pod, nil)
	return object
}

func (w *workload) kept() (names []string) {
	for _, demand := range w.Of(w.t.Context(), &w.namespace).Demands {
		if !demand.OverCap {
			names = append(names, demand.Image.String())
		}
	}
	slices.Sort(names)
	return names
}

func TestEarlierRevisionsAreKeptByTheDigestsThatRan(t *testing.T) {
	for _, kind := range []string{"Deployment", "StatefulSet", "DaemonSet"} {
		w := newWorkload(t, kind)
		w.Inventory = latest(api.Images{Images: []api.Image{{Name: tagOf(2), Digest: fixture.Digest("f")}}}) // the tag has moved
		var objects []client.Object
		for revision := 1; revision <= 4; revision++ {
			objects = append(objects, w.run(revision))
		}
		assert.Equal(t, []string{ranBy(2), ranBy(3)}, w.kept(), kind)

		assert.True(t, w.Index.Update(objects[2], nil))
		assert.Equal(t, []string{ranBy(1), ranBy(2)}, w.kept(), kind)
		for _, object := range objects {
			w.Index.Update(object, nil)
		}
		assert.Empty(t, w.Index.history.revisions)
	}
}

func TestANamespaceChoosesHowManyRevisionsAndReplicas(t *testing.T) {
	w := newWorkload(t, "Deployment", "keepRevisions: 1")
	for revision := 1; revision <= 5; revision++ {
		w.run(revision)
	}
	const withSpaces = " 3\n"
	for written, want := range map[string]int{"0": 0, withSpaces: 3, "100": 4, "two": 1, "-1": 1, "": 1, "101": 1} {
		w.namespace.Annotations = map[string]string{RevisionsAnnotation: written, FactorAnnotation: "1"}
		allowance := w.Of(t.Context(), &w.namespace)
		assert.Len(t, allowance.Demands, want, written)
		assert.Equal(t, want == 1, len(allowance.Problems) == 1, written)
		for _, demand := range allowance.Demands {
			assert.Equal(t, 1, demand.Replicas)
		}
	}
	assert.Equal(t, 2, fixture.Settings(t, "keepRevisions: null").Get().KeepRevisions, "values from an earlier release")
}

func TestARevisionWhosePodsWereNotSeenIsKeptByItsOldPinOrItsName(t *testing.T) {
	w := newWorkload(t, "Deployment", "keepRevisions: 3")
	for revision := 1; revision <= 4; revision++ {
		w.revise(revision)
	}
	w.Inventory = latest(api.Images{Images: []api.Image{
		{Name: tagOf(2), Digest: fixture.Digest("2")}, {Name: tagOf(3), Digest: fixture.Digest("f")},
	}})
	w.Restore(map[string][]ref.Image{"shop": {fixture.Image(t, ranBy(3)), fixture.Image(t, ranBy(9))}, "other": {fixture.Image(t, ranBy(1))}})
	assert.Equal(t, []string{ranBy(2), ranBy(3)}, w.kept(), "the first was never pulled")
}

func TestEarlierRevisionsGetWhatRunningImagesLeaveOfTheCap(t *testing.T) {
	w := newWorkload(t, "Deployment", "namespaceCaps: {copies: 1, bytes: 250}")
	var listed api.Images
	for revision := 1; revision <= 3; revision++ {
		w.run(revision)
		listed.Images = append(listed.Images, api.Image{Name: tagOf(revision), Digest: fixture.Digest(strconv.Itoa(revision)), Size: 100})
	}
	w.Inventory = latest(listed)
	w.Index.Update(nil, fixture.Pod("p", tagOf(3), app+"@"+fixture.Digest("3")))
	assert.Equal(t, []string{ranBy(2), ranBy(3)}, w.kept())
	assert.Empty(t, w.Of(t.Context(), &w.namespace).Problems)
}
