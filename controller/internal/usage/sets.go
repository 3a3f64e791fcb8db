package usage

import (
	"context"
	"strings"

	"github.com/opencontainers/go-digest"
	corev1 "k8s.io/api/core/v1"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
)

// setEntry is the part of a use that only an ImageSet has.
type setEntry struct {
	set, replicas string
	digest        digest.Digest
	size          int64
	// created and position are the order in which entries are charged to the namespace's budget.
	created  int64
	position int
}

// Names returns a set's images without stray spaces and repeats.
func Names(set *v1alpha1.ImageSet) []string {
	var names []string
	seen := map[string]bool{}
	for _, written := range set.Spec.Images {
		if name := strings.TrimSpace(written); !seen[name] {
			seen[name] = true
			names = append(names, name)
		}
	}
	return names
}

// Replicas returns a set's own number of replicas as text, or "" if it has none.
func Replicas(set *v1alpha1.ImageSet) string {
	if set.Spec.Replicas == nil {
		return ""
	}
	return set.Spec.Replicas.String()
}

// SecretsOf returns a set's pull secrets, or those of the default service account if it lists none.
func (d *Demands) SecretsOf(ctx context.Context, set *v1alpha1.ImageSet) []string {
	return d.secrets(ctx, set.Namespace, secretsIn(&corev1.PodSpec{ImagePullSecrets: set.Spec.ImagePullSecrets}, false))
}

// usesInSet lists the images of a set that have a digest in its status. A name that is not resolved yet pins nothing.
func usesInSet(set *v1alpha1.ImageSet) []use {
	resolved := StatusByImage(&set.Status)
	var uses []use
	u := secretsIn(&corev1.PodSpec{ImagePullSecrets: set.Spec.ImagePullSecrets}, false)
	for i, name := range Names(set) {
		if status := resolved[name]; digest.Digest(status.Digest).Validate() == nil {
			u.image = name
			u.entry = setEntry{set.Name, Replicas(set), digest.Digest(status.Digest), status.SizeBytes, set.CreationTimestamp.Unix(), i}
			uses = append(uses, u)
		}
	}
	return uses
}

// StatusByImage returns the entries of a set's status by the names of their images.
func StatusByImage(status *v1alpha1.ImageSetStatus) map[string]v1alpha1.ImageStatus {
	byImage := map[string]v1alpha1.ImageStatus{}
	for _, image := range status.Images {
		byImage[image.Image] = image
	}
	return byImage
}
