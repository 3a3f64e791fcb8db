package pullsecrets

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/login"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const namePrefix = "kuik-mesh-"

// derivedName returns the name of the secret that is derived from original. A name that would be too long ends in a hash.
func derivedName(original string) string {
	name := namePrefix + original
	if len(name) <= validation.DNS1123SubdomainMaxLength {
		return name
	}
	sum := sha256.Sum256([]byte(original))
	return fmt.Sprintf("%s-%x", strings.TrimRight(name[:validation.DNS1123SubdomainMaxLength-17], ".-"), sum[:8])
}

// isPullSecret reports whether the kubelet would read credentials from s, and s is not one of the derived secrets.
func isPullSecret(s *corev1.Secret) bool {
	return (s.Type == corev1.SecretTypeDockerConfigJson || s.Type == corev1.SecretTypeDockercfg) && !isDerived(s)
}

func isDerived(s *corev1.Secret) bool { return s.Labels[Label] == "true" }

func parse(s *corev1.Secret) (login.DockerConfig, error) {
	key := corev1.DockerConfigJsonKey
	if s.Type == corev1.SecretTypeDockercfg {
		key = corev1.DockerConfigKey
	}
	config, err := login.ParseDockerConfig(s.Data[key])
	if err != nil {
		return config, fmt.Errorf("the pull secret %s is not readable (%w); make it again with kubectl create secret docker-registry",
			s.Name, err)
	}
	return config, nil
}

// usable keeps the credentials that the kubelet can pass on: those with a name or password.
func usable(credentials []oci.Credential) []oci.Credential {
	var kept []oci.Credential
	for _, c := range credentials {
		plain := oci.Credential{Username: c.Username, Password: c.Password}
		if !plain.Anonymous() && !slices.Contains(kept, plain) {
			kept = append(kept, plain)
		}
	}
	return kept
}

// translate returns the entries of a Docker config that gives the kubelet, for the rewritten
// names of repositories, the credentials that config gives it for the original ones.
//
// It translates repositories and not keys, because a key may have a wildcard in its host. The host becomes part of
// the rewritten path, where the kubelet allows no wildcard.
//
// scopes is the shortest list of repositories that gives the same result. A scope without a path stands for a whole
// registry. They are stored on the derived secret, so that it can be translated again when the original changes.
func translate(config login.DockerConfig, endpoint string, repositories []ref.Repository) (entries auths, scopes []string) {
	entries = auths{}
	add := func(scope ref.Repository, credentials []oci.Credential) {
		for i, c := range credentials {
			key := endpoint + "/" + ref.EncodeRegistry(scope.Registry) + "/" + scope.Path
			if i > 0 {
				// A JSON key can appear only once. The kubelet drops a key's query, and then tries every credential under that key.
				key += fmt.Sprintf("?%d", i)
			}
			entries[key] = authEntry{base64.StdEncoding.EncodeToString([]byte(c.Username + ":" + c.Password))}
		}
		scopes = append(scopes, scope.Registry+"/"+scope.Path)
	}
	for _, repository := range repositories {
		registry := ref.Repository{Registry: repository.Registry}
		general := usable(config.Match(registry))
		add(registry, general)
		specific := slices.DeleteFunc(usable(config.Match(repository)), func(c oci.Credential) bool { return slices.Contains(general, c) })
		if len(specific) > 0 {
			add(repository, specific)
		}
	}
	slices.Sort(scopes)
	return entries, slices.Compact(scopes)
}

func readScopes(annotation string) []ref.Repository {
	var scopes []ref.Repository
	for scope := range strings.FieldsSeq(annotation) {
		registry, path, _ := strings.Cut(scope, "/")
		scopes = append(scopes, ref.Repository{Registry: registry, Path: path})
	}
	return scopes
}
