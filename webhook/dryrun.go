package webhook

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// dryRunAnnotation marks the pods of a Trial, so that this webhook leaves them alone when their dry runs come through it.
const dryRunAnnotation = "kuik-mesh.io/trial"

// Trial is the input of a dry run: a pod with its new image names and the same pod without them, each ready to be created.
type Trial struct{ Rewritten, Unchanged *corev1.Pod }

// checkDryRun asks whether the cluster would admit the pod with the new names and the derived pull secrets.
func (a *admission) checkDryRun(ctx context.Context, fields []imageField, names, derivedSecrets []string, originals Originals) error {
	if !a.policy.settings.DryRun {
		return nil
	}
	pods := Trial{Rewritten: a.dryRunPod(), Unchanged: a.dryRunPod()}
	spec := &pods.Rewritten.Spec
	originals = maps.Clone(originals)
	images := map[string]*string{}
	for _, containers := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			images[containers[i].Name] = &containers[i].Image
		}
	}
	for _, volume := range spec.Volumes {
		if volume.Image != nil {
			images[volumePrefix+volume.Name] = &volume.Image.Reference
		}
	}
	for i, field := range fields {
		if names[i] != "" {
			*images[field.key] = names[i]
			originals[field.key] = field.image
		}
	}
	for _, name := range derivedSecrets {
		spec.ImagePullSecrets = append(spec.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
	}
	pods.Rewritten.Annotations[OriginalImagesAnnotation] = writeMap(originals)
	return a.cluster.Admits(ctx, pods)
}

// dryRunPod returns a copy of the pod that the controller can create.
func (a *admission) dryRunPod() *corev1.Pod {
	pod := a.pod.DeepCopy()
	copied := &corev1.Pod{Spec: pod.Spec, ObjectMeta: metav1.ObjectMeta{
		Namespace: a.namespace, Name: pod.Name, GenerateName: pod.GenerateName, Labels: pod.Labels,
		Annotations: map[string]string{dryRunAnnotation: "true"}, OwnerReferences: pod.OwnerReferences,
	}}
	maps.Copy(copied.Annotations, pod.Annotations)
	for i := range copied.OwnerReferences {
		// Setting it needs a permission on the owner, which the controller does not have.
		copied.OwnerReferences[i].BlockOwnerDeletion = nil
	}
	// A pod cannot be created with ephemeral containers, so the dry run has them as ordinary ones.
	copied.Spec.Containers = slices.Concat(pod.Spec.Containers, ephemeralContainers(&pod.Spec))
	copied.Spec.EphemeralContainers = nil
	return copied
}
