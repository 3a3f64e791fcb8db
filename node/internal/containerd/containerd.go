// Package containerd imports images from the content store of this node's containerd, without a download.
package containerd

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/http"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/authz"
	"github.com/kuik-mesh/kuik-mesh/node/internal/download"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ingest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Records is what an Importer needs of the metadata store.
type Records interface {
	Image(record.ImageID) *record.Image
	Tag(repo, name string) *record.Tag
	RefreshOrSearch(context.Context, metadata.Query)
}

// Receiver verifies and stores an item.
type Receiver interface {
	Receive(context.Context, download.Request, io.Reader) (release func(), err error)
}

// Importer is safe for concurrent use.
type Importer struct {
	// Open opens content in containerd's store. It is nil unless the operator allows that.
	Open func(digest.Digest) (fs.File, error)
	// Allows refuses a registry that the operator has not allowed.
	Allows func(registry string) error
	// Platform is this node's.
	Platform   string
	Records    Records
	Assessor   *replica.Assessor
	Replicas   *replica.Local
	Authorizer *authz.Authorizer
	Ingester   *ingest.Ingester
	Receiver   Receiver
	Log        *slog.Logger
}

// RuntimeImage names an image in containerd's store. That store has only digests, and knowing a digest
// gives no access, so the caller, who has the mesh secret, asserts which repository the image came from.
type RuntimeImage struct {
	// Name has the digest, and the tag if the runtime pulled it by that.
	Name       ref.Image
	Credential oci.Credential
	// NoPullSecrets means that no pod has needed a credential of its own for the repository.
	NoPullSecrets bool
}

// Import verifies and stores what containerd has of an image. It reports whether the mesh then has every kept platform.
func (im *Importer) Import(ctx context.Context, running RuntimeImage) (complete bool, _ error) {
	name := running.Name
	if im.Open == nil {
		return false, oci.Errorf(http.StatusNotFound, "UNSUPPORTED",
			"this peer does not read its runtime's content; give it --containerd-content")
	}
	if err := im.Allows(name.Repository.Registry); err != nil {
		return false, err
	}
	id := record.ImageID{Repo: name.Repository.String(), Digest: name.Digest}
	done := im.Replicas.Use(id)
	defer done()
	im.Records.RefreshOrSearch(ctx, metadata.QueryFor(name))
	image := im.Records.Image(id)
	if image == nil || !im.Assessor.Servable(image) {
		from := &source{importer: im, repo: name.Repository}
		defer from.close()
		if err := from.walk(ctx, image, id.Digest); err != nil {
			return false, fmt.Errorf("importing %s from the runtime: %w", name, err)
		}
		image = from.draft.Image()
		im.Log.Info("imported an image from the runtime", "image", name.String(), "bytes", from.bytes, "items_missing", from.missing)
	}
	if im.Authorizer.AuthorizeRunning(ctx, name.Repository, image, running.Credential, running.NoPullSecrets) {
		image = image.Merge(&record.Image{Root: image.Root, Visibility: record.Public})
	}
	// What the mesh knows of a tag is newer than what a running pod once pulled.
	if im.Records.Tag(id.Repo, name.Tag) != nil {
		name.Tag = ""
	}
	storedHere := len(im.Replicas.CompletePlatforms(image)) > 0 || !im.Assessor.Servable(image)
	im.Ingester.Publish(ctx, name, image, storedHere)
	return im.Assessor.Assess(id.Repo, image.Merge(im.Records.Image(id))).AllPlatforms, nil
}
