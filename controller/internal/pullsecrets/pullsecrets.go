// Package pullsecrets maintains a derived pull secret beside each pull secret that a rewritten pod lists.
//
// The kubelet chooses credentials by the image's name, so a rewritten name matches none in the pod's own secrets.
// The derived secret, which its label and package webhook call a companion, has the same credentials under the
// rewritten names. It is owned by the original and follows its changes.
package pullsecrets

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/login"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

const (
	// Label marks a derived secret.
	Label = "kuik-mesh.io/companion"

	scopesAnnotation = "kuik-mesh.io/scopes"
	// writeAttempts allows for the pods of one rollout racing to create the same derived secret.
	writeAttempts = 4
)

// Usage says which pull secrets the cluster's workloads use. It is implemented by usage.Demands.
type Usage interface {
	RepositoriesUsing(namespace, secret string) []ref.Repository
	SecretsOf(ctx context.Context, set *v1alpha1.ImageSet) []string
}

// ErrPodExists means that a pod needs a derived secret which it does not list, and that only a new pod can.
var ErrPodExists = errors.New("no companion can be added to a pod that exists; recreate the pod")

// Manager creates derived secrets during admission, and reads credentials from the originals.
type Manager struct {
	// Cache is read first. Live, which has no cache, is read when the cache may be out of date.
	Cache    client.Reader
	Live     client.Client
	Settings *settings.Store
	Usage    Usage
	Events   events.EventRecorder
}

// Ensure writes the derived secrets that a pod needs, and returns the names of those that it does not list yet.
func (m *Manager) Ensure(ctx context.Context, need webhook.SecretNeed) ([]string, error) {
	var missing []string
	for _, name := range need.Secrets {
		if name == "" || slices.ContainsFunc(need.Secrets, func(other string) bool { return derivedName(other) == name }) {
			continue
		}
		original, err := m.read(ctx, need.Namespace, name)
		if err != nil {
			return nil, err
		}
		if original != nil && !isPullSecret(original) {
			continue
		}
		listed := slices.Contains(need.Secrets, derivedName(name))
		// A secret that does not exist yet is listed all the same. Reconcile derives it when the original appears.
		if original != nil {
			if err := m.prepare(ctx, original, need, listed); err != nil {
				return nil, err
			}
		}
		if !listed && !need.Fixed && !slices.Contains(missing, derivedName(name)) {
			missing = append(missing, derivedName(name))
		}
	}
	return missing, nil
}

// prepare writes the secret that is derived from original, if the pod lists it or can be made to.
// Otherwise it returns an error if the pod's images need a credential from original.
func (m *Manager) prepare(ctx context.Context, original *corev1.Secret, need webhook.SecretNeed, listed bool) error {
	config, err := parse(original)
	if err != nil {
		if !need.DryRun {
			m.warn(original, err)
		}
		return err
	}
	if listed || !need.Fixed {
		return m.write(ctx, content{original: original, config: config, repositories: need.Repositories}, need.DryRun)
	}
	if slices.ContainsFunc(need.Repositories, func(r ref.Repository) bool { return len(usable(config.Match(r))) > 0 }) {
		return fmt.Errorf("they need the pull secret %s, and %w", original.Name, ErrPodExists)
	}
	return nil
}

// read returns nil for a secret that does not exist.
func (m *Manager) read(ctx context.Context, namespace, name string) (*corev1.Secret, error) {
	key := client.ObjectKey{Namespace: namespace, Name: name}
	found := &corev1.Secret{}
	err := m.Cache.Get(ctx, key, found)
	if err != nil {
		err = m.Live.Get(ctx, key, found)
	}
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("reading the pull secret %s: %w", name, err)
	}
	return found, nil
}

// cachedDerived returns the secret that is derived from original, or nil if the cache has none.
func (m *Manager) cachedDerived(ctx context.Context, original *corev1.Secret) *corev1.Secret {
	derived := &corev1.Secret{}
	err := m.Cache.Get(ctx, client.ObjectKey{Namespace: original.Namespace, Name: derivedName(original.Name)}, derived)
	if err != nil || !isDerived(derived) {
		return nil
	}
	return derived
}

// content is what a derived secret is made from.
type content struct {
	original *corev1.Secret
	config   login.DockerConfig
	// repositories are to be covered besides those that it covers already.
	repositories []ref.Repository
	// confirmed means that the registries have accepted the credentials in config, so the previous ones are not needed.
	confirmed bool
}

func (m *Manager) write(ctx context.Context, c content, dryRun bool) error {
	original := c.original
	name := derivedName(original.Name)
	endpoint := m.Settings.Get().Policy.Endpoint()
	if cached := m.cachedDerived(ctx, original); cached != nil && !c.fill(cached, endpoint) {
		return nil
	}
	writer := m.Live
	if dryRun {
		writer = client.NewDryRunClient(writer)
	}
	var err error
	for range writeAttempts {
		current := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: original.Namespace, Name: name}}
		_, err = controllerutil.CreateOrUpdate(ctx, writer, current, func() error {
			if current.ResourceVersion == "" { // it does not exist yet
				current.Labels = map[string]string{Label: "true"}
				current.Type = corev1.SecretTypeDockerConfigJson
			}
			if !isDerived(current) {
				return errors.New("another secret has that name; rename it")
			}
			c.fill(current, endpoint)
			return nil
		})
		if !apierrors.IsAlreadyExists(err) && !apierrors.IsConflict(err) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("writing the secret %s: %w", name, err)
	}
	return nil
}

// fill brings derived up to date, and reports whether that changed it.
func (c content) fill(derived *corev1.Secret, endpoint string) bool {
	entries, scopes := translate(c.config, endpoint, append(readScopes(derived.Annotations[scopesAnnotation]), c.repositories...))
	owners := []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: c.original.Name, UID: c.original.UID}}
	// An original that was deleted and made again has another UID, and its deletion has ended the old credentials' access.
	sameOriginal := len(derived.OwnerReferences) > 0 && derived.OwnerReferences[0].UID == c.original.UID
	if sameOriginal && !c.confirmed {
		entries = entries.withPrevious(authsOf(derived))
	}
	text := entries.encode()
	annotation := strings.Join(scopes, " ")
	if bytes.Equal(derived.Data[corev1.DockerConfigJsonKey], text) && derived.Annotations[scopesAnnotation] == annotation &&
		slices.Equal(derived.OwnerReferences, owners) {
		return false
	}
	derived.Data = map[string][]byte{corev1.DockerConfigJsonKey: text}
	derived.OwnerReferences = owners
	metav1.SetMetaDataAnnotation(&derived.ObjectMeta, scopesAnnotation, annotation)
	return true
}

func (m *Manager) warn(original *corev1.Secret, problem error) {
	m.Events.Eventf(original, nil, corev1.EventTypeWarning, string(api.CodeUnreadablePullSecret), "Translate", "%.900s", problem.Error())
}

// Credentials returns what the kubelet would try for a repository, given a pod's pull secrets.
func (m *Manager) Credentials(ctx context.Context, namespace string, secrets []string, repository ref.Repository) []oci.Credential {
	var credentials []oci.Credential
	for _, name := range secrets {
		var secret corev1.Secret
		if err := m.Cache.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, &secret); err != nil || !isPullSecret(&secret) {
			continue
		}
		if config, err := parse(&secret); err == nil {
			credentials = append(credentials, config.Match(repository)...)
		}
	}
	return usable(credentials)
}

// ImageSetCredentials is Credentials for the pull secrets of a set, or of the default service account if it has none.
func (m *Manager) ImageSetCredentials(ctx context.Context, set *v1alpha1.ImageSet, repository ref.Repository) []oci.Credential {
	return m.Credentials(ctx, set.Namespace, m.Usage.SecretsOf(ctx, set), repository)
}
