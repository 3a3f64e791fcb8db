// Package exclusions lists the registries, repositories and nodes whose pods are not rewritten, because runtimes can
// pull those images and the mesh cannot. Each such pod would otherwise fail a pull and wait for a failover.
// Problem codes and annotations call an exclusion a bypass.
//
// The controller keeps prefetching the excluded images. The exclusion of a registry or repository ends as soon as the
// mesh has an image from it, so none has to be undone by hand.
package exclusions

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Annotation is on the settings' ConfigMap, and has the entries as JSON. The leader shares them with the other pods that way.
const Annotation = "kuik-mesh.io/bypassed"

var (
	ecr = regexp.MustCompile(`^[0-9]+\.dkr[.-]ecr(-fips)?\.`)
	// cloudRegistries has, by the scheme of a node's provider ID, the registries that accept that node's identity.
	// They host public images too, so they are excluded only in their own cloud.
	cloudRegistries = map[string]*regexp.Regexp{
		"gce":   regexp.MustCompile(`^([^.]+\.)?gcr\.io$|\.pkg\.dev$`),
		"azure": regexp.MustCompile(`\.azurecr\.(io|cn|de|us)$`),
	}
)

// entry is a repository that a runtime has pulled from after its peer could not.
type entry struct {
	Registry string `json:"registry"`
	Path     string `json:"path"`
	// NodeCredential means that the registry refused the peer, so the runtime must have used a credential of the node's.
	NodeCredential bool      `json:"nodeLogin,omitempty"`
	Until          time.Time `json:"until"`
}

// List is safe for concurrent use. Every controller pod has one.
type List struct {
	mu      sync.RWMutex
	entries []entry
	// held counts the images with a holder, by registry and by repository.
	held   map[string]int
	clouds map[string]bool
}

// Reason says why a pod should pull from a repository directly, and is empty if it should not.
// plugins is whether the peers have the kubelet's credential plugins.
func (l *List) Reason(repository ref.Repository, hasSecrets, plugins bool) string {
	l.mu.RLock()
	defer l.mu.RUnlock()
	registry := repository.Registry
	if !plugins && !hasSecrets && l.held[repository.String()] == 0 && l.trustsNodes(registry) {
		return registry + " may need the node's identity, which the peers lack; set the chart's upstream.credentialProvider.preset"
	}
	for _, e := range l.entries {
		if e.Registry != registry || e.NodeCredential && hasSecrets || time.Now().After(e.Until) {
			continue
		}
		if scope := l.scope(e); scope == registry || scope == repository.String() {
			return fmt.Sprintf("%s: runtimes pull from %s, and peers cannot", api.CodeRegistryBypassed, scope)
		}
	}
	return ""
}

// scope returns what an entry excludes now: its registry, its repository, or "" for nothing.
func (l *List) scope(e entry) string {
	repository := ref.Repository{Registry: e.Registry, Path: e.Path}.String()
	switch {
	case l.held[e.Registry] == 0:
		return e.Registry
	// Even if the mesh has the repository, that came through a pull secret, and a pod without one cannot read it.
	case e.NodeCredential || l.held[repository] == 0:
		return repository
	}
	return ""
}

// trustsNodes reports whether a registry is likely to authenticate this cluster's nodes by their cloud identity.
func (l *List) trustsNodes(registry string) bool {
	for cloud, pattern := range cloudRegistries {
		if l.clouds[cloud] && pattern.MatchString(registry) {
			return true
		}
	}
	return ecr.MatchString(registry)
}

// Load takes the entries from the ConfigMap. An annotation that is damaged counts as empty.
func (l *List) Load(settings *corev1.ConfigMap) {
	var entries []entry
	if json.Unmarshal([]byte(settings.Annotations[Annotation]), &entries) != nil {
		entries = nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = entries
}

// ObserveNode records which cloud the cluster is in.
func (l *List) ObserveNode(node *corev1.Node) {
	if cloud, _, _ := strings.Cut(node.Spec.ProviderID, ":"); cloudRegistries[cloud] != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.clouds == nil {
			l.clouds = map[string]bool{}
		}
		l.clouds[cloud] = true
	}
}

// ObserveImage records a change to a CachedImage. old is nil for a new one, and current for a deleted one.
func (l *List) ObserveImage(old, current *v1alpha1.CachedImage) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.count(old, -1)
	l.count(current, 1)
}

func (l *List) count(cached *v1alpha1.CachedImage, by int) {
	if cached == nil || len(cached.Status.Holders) == 0 {
		return
	}
	image, err := ref.Parse(cached.Spec.Image)
	if err != nil {
		return
	}
	if l.held == nil {
		l.held = map[string]int{}
	}
	for _, name := range []string{image.Repository.Registry, image.Repository.String()} {
		l.held[name] += by
		if l.held[name] <= 0 {
			delete(l.held, name)
		}
	}
}

// with returns the entries that are still in force plus added, and the scope that added excludes.
// The scope is empty if added changes nothing.
func (l *List) with(added entry) (_ []entry, scope string) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	var entries []entry
	for _, e := range l.entries {
		if time.Now().After(e.Until) || l.scope(e) == "" {
			continue
		}
		if e.Registry == added.Registry && e.Path == added.Path && e.NodeCredential == added.NodeCredential {
			return nil, ""
		}
		entries = append(entries, e)
	}
	return append(entries[max(0, len(entries)+1-maxEntries):], added), l.scope(added)
}
