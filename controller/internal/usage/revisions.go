package usage

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/transform"
)

const (
	// maxRevisionsRun bounds the revisions whose pods' images are remembered. Those that are kept are read regularly, so others go first.
	maxRevisionsRun = 1 << 15
	// maxImageIDs bounds what is remembered of one revision, whose pods run different digests if a tag moves.
	maxImageIDs = 32
)

// revision is one version of the template of a Deployment, StatefulSet or DaemonSet.
type revision struct {
	number int64
	// hash is in the labels of its pods.
	hash string
	uses []use
}

type revisionKey struct{ namespace, hash string }

// history has the workloads' revisions, and what their pods have run. The Index's mutex guards it.
type history struct {
	// revisions is keyed by namespace, by workload and by the name of the ReplicaSet or ControllerRevision.
	revisions map[string]map[types.UID]map[string]revision
	// imageIDs outlives the pods that reported them.
	imageIDs *simplelru.LRU[revisionKey, []string]
}

// revisionOf returns the revision that an object stands for, and its workload. That is empty for any other object, which may be nil.
func revisionOf(object client.Object) (workload types.UID, r revision) {
	var template *corev1.PodTemplateSpec
	switch o := object.(type) {
	case *appsv1.ReplicaSet:
		template = &o.Spec.Template
		r.hash = o.Labels[appsv1.DefaultDeploymentUniqueLabelKey]
		r.number, _ = strconv.ParseInt(o.Annotations[transform.RevisionAnnotation], 10, 64) // without one it is the oldest
	case *appsv1.ControllerRevision:
		template = transform.TemplateOf(o)
		r.hash = cmp.Or(o.Labels[appsv1.ControllerRevisionHashLabelKey], o.Name) // a StatefulSet's pods have the name
		r.number = o.Revision
	}
	if template == nil || metav1.GetControllerOfNoCopy(object) == nil {
		return "", revision{}
	}
	r.uses = usesInTemplate(template)
	return metav1.GetControllerOfNoCopy(object).UID, r
}

// update reports whether a revision has changed.
func (h *history) update(old, current client.Object) (changed bool) {
	if pod, isPod := current.(*corev1.Pod); isPod {
		h.noteImageIDs(pod)
	}
	oldWorkload, before := revisionOf(old)
	workload, after := revisionOf(current)
	if oldWorkload == workload && before.number == after.number && slices.Equal(before.uses, after.uses) {
		return false
	}
	if oldWorkload != "" {
		h.remove(old, oldWorkload)
	}
	if workload != "" {
		h.add(current, workload, after)
	}
	return true
}

func (h *history) add(object client.Object, workload types.UID, r revision) {
	namespace := object.GetNamespace()
	if h.revisions == nil {
		h.revisions = map[string]map[types.UID]map[string]revision{}
	}
	if h.revisions[namespace] == nil {
		h.revisions[namespace] = map[types.UID]map[string]revision{}
	}
	if h.revisions[namespace][workload] == nil {
		h.revisions[namespace][workload] = map[string]revision{}
	}
	h.revisions[namespace][workload][object.GetName()] = r
}

func (h *history) remove(object client.Object, workload types.UID) {
	workloads := h.revisions[object.GetNamespace()]
	delete(workloads[workload], object.GetName())
	if len(workloads[workload]) == 0 {
		delete(workloads, workload)
	}
	if len(workloads) == 0 {
		delete(h.revisions, object.GetNamespace())
	}
}

func (h *history) noteImageIDs(pod *corev1.Pod) {
	hash := cmp.Or(pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey], pod.Labels[appsv1.ControllerRevisionHashLabelKey])
	if hash == "" {
		return
	}
	if h.imageIDs == nil {
		h.imageIDs, _ = simplelru.NewLRU[revisionKey, []string](maxRevisionsRun, nil) // the size is positive
	}
	key := revisionKey{pod.Namespace, hash}
	known, _ := h.imageIDs.Get(key)
	for _, u := range usesOf(pod) {
		if u.imageID != "" && !slices.Contains(known, u.imageID) && len(known) < maxImageIDs {
			known = append(slices.Clip(known), u.imageID)
		}
	}
	h.imageIDs.Add(key, known)
}

// earlierUse is an image of a revision that is no longer its workload's newest.
type earlierUse struct {
	use
	// age is 1 for the revision before the newest.
	age int
	// imageIDs are those that the revision's pods have reported, for any container.
	imageIDs []string
}

// earlierUses returns the images of each workload's revisions before the newest, as far back as count.
func (x *Index) earlierUses(namespace string, count int) (uses []earlierUse) {
	x.mu.Lock() // reading imageIDs changes its order
	defer x.mu.Unlock()
	for _, revisions := range x.history.revisions[namespace] {
		newestFirst := slices.SortedFunc(maps.Values(revisions), func(a, b revision) int {
			return cmp.Or(cmp.Compare(b.number, a.number), cmp.Compare(a.hash, b.hash))
		})
		for age := 1; age <= count && age < len(newestFirst); age++ {
			var imageIDs []string
			if x.history.imageIDs != nil {
				imageIDs, _ = x.history.imageIDs.Get(revisionKey{namespace, newestFirst[age].hash})
			}
			for _, u := range newestFirst[age].uses {
				uses = append(uses, earlierUse{u, age, imageIDs})
			}
		}
	}
	return uses
}
