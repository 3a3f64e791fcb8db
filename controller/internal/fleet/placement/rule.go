// Package placement decides which members get an ImageSet and with what spec, and combines their reports into its status.
// It does no I/O.
package placement

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/opencontainers/go-digest"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

// Rule is a set's placement, validated and with its selectors compiled. It is not safe for concurrent use.
type Rule struct {
	set       *v1alpha1.ImageSet
	selector  labels.Selector
	overrides []labels.Selector
	// images are those that have a digest in the set's status, which shows that the set's own credentials could read them.
	images []ref.Image
	// complete is whether every image of the set has a digest.
	complete bool
	// variants caches the results of For, by which overrides apply.
	variants map[string]*Variant
}

// Variant is a set with some overrides applied. It is immutable.
type Variant struct {
	link.Assignment
	Images []Image
}

// Image is one entry of a variant.
type Image struct{ OnHub, OnMember ref.Image }

// Compile validates a set that has a placement.
func Compile(set *v1alpha1.ImageSet, policy *webhook.Policy) (*Rule, error) {
	r := &Rule{set: set, complete: true, variants: map[string]*Variant{}}
	resolved := usage.StatusByImage(&set.Status)
	for _, name := range usage.Names(set) {
		route, routed := policy.Route(name)
		image := usage.WithDefaultTag(route.Upstream)
		image.Digest = digest.Digest(resolved[name].Digest)
		if !routed || image.Digest.Validate() != nil {
			r.complete = false
			continue
		}
		r.images = append(r.images, image)
	}
	var err error
	r.selector, err = metav1.LabelSelectorAsSelector(&set.Spec.Placement.ClusterSelector)
	if err != nil {
		return nil, fmt.Errorf("clusterSelector is not valid: %w", err)
	}
	for i, override := range set.Spec.Placement.Overrides {
		selector, err := metav1.LabelSelectorAsSelector(&override.ClusterSelector)
		if err == nil && override.Registry != "" {
			err = checkRegistry(override.Registry, r.images)
		}
		if err != nil {
			return nil, fmt.Errorf("overrides[%d] is not valid: %w", i, err)
		}
		r.overrides = append(r.overrides, selector)
	}
	return r, nil
}

func checkRegistry(registry string, images []ref.Image) error {
	for _, image := range append([]ref.Image{{Repository: ref.Repository{Path: "any"}}}, images...) {
		if _, err := withRegistry(image, registry); err != nil {
			return fmt.Errorf("give the registry as HOST[:PORT][/PATH], such as mirror.example/eu: %w", err)
		}
	}
	return nil
}

// withRegistry returns image with its registry replaced by HOST[:PORT][/PATH], or unchanged if registry is empty.
func withRegistry(image ref.Image, registry string) (ref.Image, error) {
	if registry == "" {
		return image, nil
	}
	host, path, _ := strings.Cut(strings.TrimRight(strings.TrimSpace(registry), "/")+"/"+image.Repository.Path, "/")
	repository, err := ref.NewRepository(host, path)
	if err != nil {
		return image, err
	}
	// In an image name, a host without a dot or a port is read as a user of Docker Hub.
	if again, _ := ref.ParseRepository(repository.String()); again != repository {
		return image, fmt.Errorf("%q is no host's name", host)
	}
	image.Repository = repository
	return image, nil
}

// Matches reports whether a cluster may get the set.
func (r *Rule) Matches(cluster *Cluster) bool { return r.selector.Matches(cluster.Labels) }

// For returns the set as a cluster is to have it.
func (r *Rule) For(cluster *Cluster) *Variant {
	applying := make([]byte, len(r.overrides))
	for i, selector := range r.overrides {
		if selector.Matches(cluster.Labels) {
			applying[i] = 1
		}
	}
	if r.variants[string(applying)] == nil {
		r.variants[string(applying)] = r.variant(applying)
	}
	return r.variants[string(applying)]
}

// Unchanged returns the variant that has no spec, which leaves a member's copy as it is.
func Unchanged(set *v1alpha1.ImageSet) *Variant {
	return &Variant{Assignment: link.Assignment{Namespace: set.Namespace, Name: set.Name}}
}

func (r *Rule) variant(applying []byte) *Variant {
	v := Unchanged(r.set)
	if len(r.images) == 0 {
		return v
	}
	// The spec has no refresh, because only the hub follows tags.
	registry := ""
	v.Spec = &v1alpha1.ImageSetSpec{Replicas: r.set.Spec.Replicas, ImagePullSecrets: r.set.Spec.ImagePullSecrets, PrePull: r.set.Spec.PrePull}
	for i, override := range r.set.Spec.Placement.Overrides {
		if applying[i] == 0 {
			continue
		}
		v.Spec.Replicas = cmp.Or(override.Replicas, v.Spec.Replicas)
		registry = cmp.Or(override.Registry, registry)
		if override.PrePull != nil || override.NoPrePull {
			v.Spec.PrePull = override.PrePull
		}
	}
	for _, image := range r.images {
		onMember, _ := withRegistry(image, registry) // Compile has checked it
		if name := onMember.String(); !slices.Contains(v.Spec.Images, name) {
			v.Spec.Images = append(v.Spec.Images, name)
			v.Images = append(v.Images, Image{image, onMember})
		}
	}
	text, _ := json.Marshal(v.Spec) // it came from JSON
	v.Revision = fmt.Sprintf("%.12x", sha256.Sum256(text))
	return v
}
