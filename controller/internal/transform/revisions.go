package transform

import (
	"encoding/json"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// RevisionAnnotation numbers the ReplicaSets of a Deployment.
const RevisionAnnotation = "deployment.kubernetes.io/revision"

// ownedMetadata is metadata with the object's controller.
func ownedMetadata(m *metav1.ObjectMeta) metav1.ObjectMeta {
	kept := metadata(m)
	if owner := metav1.GetControllerOf(m); owner != nil {
		kept.OwnerReferences = []metav1.OwnerReference{*owner}
	}
	return kept
}

// controllerRevision replaces the patch that a StatefulSet or DaemonSet has stored with the template in it, for TemplateOf.
func controllerRevision(r *appsv1.ControllerRevision) appsv1.ControllerRevision {
	kept := appsv1.ControllerRevision{ObjectMeta: ownedMetadata(&r.ObjectMeta), Revision: r.Revision}
	kept.Data.Object = r.Data.Object // an informer may transform an object twice
	owner := metav1.GetControllerOfNoCopy(r)
	if owner == nil || owner.Kind != "StatefulSet" && owner.Kind != "DaemonSet" {
		return kept
	}
	var patch struct {
		Spec struct {
			Template corev1.PodTemplateSpec `json:"template"`
		} `json:"spec"`
	}
	if json.Unmarshal(r.Data.Raw, &patch) == nil {
		kept.Data.Object = &corev1.PodTemplate{Template: template(&patch.Spec.Template)}
	}
	return kept
}

// TemplateOf returns the template of a stripped ControllerRevision, or nil if it is not a StatefulSet's or a DaemonSet's.
func TemplateOf(r *appsv1.ControllerRevision) *corev1.PodTemplateSpec {
	if stored, found := r.Data.Object.(*corev1.PodTemplate); found {
		return &stored.Template
	}
	return nil
}
