package pullsecrets

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// During an outage the mesh serves a private image only to a credential that the registry has accepted before. So
// when a password is rotated, the derived secret keeps the previous one too, until the registry has confirmed the new one.

// previousMark is in the key of such a credential. The kubelet drops it with the rest of the key's query.
const previousMark = "?previous"

// auths are the entries of a derived secret's Docker config, by key.
type auths map[string]authEntry

type authEntry struct {
	Auth string `json:"auth"`
}

type dockerConfig struct {
	Auths auths `json:"auths"`
}

func (a auths) encode() []byte {
	text, _ := json.Marshal(dockerConfig{a}) // strings always encode
	return text
}

// authsOf returns none for a derived secret that somebody has damaged.
func authsOf(derived *corev1.Secret) auths {
	var config dockerConfig
	_ = json.Unmarshal(derived.Data[corev1.DockerConfigJsonKey], &config)
	return config.Auths
}

func isPrevious(key string) bool { return strings.Contains(key, previousMark) }

func (a auths) hasPrevious() bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(a)), isPrevious)
}

// related returns the entries that apply to some of the same repositories as key.
func (a auths) related(key string) auths {
	scope, _, _ := strings.Cut(key, "?")
	found := auths{}
	for other, entry := range a {
		if otherScope, _, _ := strings.Cut(other, "?"); strings.HasPrefix(scope, otherScope) || strings.HasPrefix(otherScope, scope) {
			found[other] = entry
		}
	}
	return found
}

// withPrevious adds to the current entries those of old that they have replaced. A credential that was removed
// without a replacement is not kept. After a second rotation the first credential stays, since the second was never confirmed.
func (a auths) withPrevious(old auths) auths {
	merged := maps.Clone(a)
	for i, key := range slices.Sorted(maps.Keys(old)) {
		replacements := a.related(key)
		if len(replacements) == 0 || slices.Contains(slices.Collect(maps.Values(replacements)), old[key]) {
			continue
		}
		if isPrevious(key) {
			merged[key] = old[key]
		} else if !old.related(key).hasPrevious() {
			scope, _, _ := strings.Cut(key, "?")
			merged[fmt.Sprint(scope, previousMark, i)] = old[key]
		}
	}
	return merged
}
