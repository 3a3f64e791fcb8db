package authz

import (
	"context"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// importTimeout is how long upstream has to say who may read an image that was imported from containerd.
const importTimeout = 10 * time.Second

// confirmAnonymously returns nil if upstream serves the image without a credential.
func (a *Authorizer) confirmAnonymously(ctx context.Context, repo ref.Repository, image *record.Image) error {
	request := registries.Request{Repo: repo, Credentials: registries.AnonymousOnly(), Optional: true}
	_, result := a.registries.Confirm(ctx, request, image.Root)
	return result.Err
}

// ProbeVisibility records whether an image that was pulled with a credential is public. In an outage it stays unknown, and so private.
func (a *Authorizer) ProbeVisibility(ctx context.Context, repo ref.Repository, image *record.Image) {
	update := &record.Image{Root: image.Root}
	switch err := a.confirmAnonymously(ctx, repo, image); {
	case err == nil:
		update.Visibility = record.Public
	case registries.KindOf(err) != registries.Outage:
		update.Visibility = record.Private
	default:
		return
	}
	a.records.Write(record.Entry{Repo: repo.String(), Image: update})
}

// AuthorizeRunning decides who may read an image that was imported from containerd. It reports whether the image is public,
// and otherwise records a grant if upstream accepts the pod's credential. noPullSecrets says that no pod has one for the repository.
func (a *Authorizer) AuthorizeRunning(
	ctx context.Context, repo ref.Repository, image *record.Image, credential oci.Credential, noPullSecrets bool,
) (public bool) {
	if image.Visibility == record.Public {
		return true
	}
	limited, cancel := context.WithTimeout(ctx, importTimeout)
	defer cancel()
	err := a.confirmAnonymously(limited, repo, image)
	if err == nil {
		return true
	}
	kind := registries.KindOf(err)
	credentials := slices.DeleteFunc(a.registries.Credentials(repo, credential), registries.Credential.Anonymous)
	if len(credentials) == 0 {
		// Upstream cannot tell, but an image that runs without any credential can already be run by every pod on this node.
		neverPrivate := noPullSecrets && image.Visibility == record.Unknown && a.records.Grants(repo.String()) == nil
		return neverPrivate && (kind == registries.Outage || kind == registries.NotFound)
	}
	if kind != registries.Outage {
		// The image may have been deleted, but a credential that can list the repository's tags is one that upstream accepts for it.
		_, result := a.registries.Tags(limited, registries.Request{Repo: repo, Credentials: credentials, Optional: true})
		if result.Err == nil {
			a.RecordAcceptance(ctx, ref.Image{Repository: repo, Digest: image.Root.Digest}, image, result.Accepted)
		}
	}
	return false
}
