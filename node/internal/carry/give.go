// Package carry moves an image between two meshes part by part, with neither
// knowing the other: a caller that has the secret stands on each side.
//
// The giving side hands out only what the image lists. The adopting side takes
// from its own peers what they have, verifies the rest, and publishes the
// record once the image is whole.
package carry

import (
	"context"
	"io"
	"net/http"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ledger"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Carrier is safe for concurrent use.
type Carrier struct {
	Inventory *inventory.Inventory
	Fetcher   *fetch.Fetcher
	Origin    *origin.Origin
}

// Describe returns the manifest that a name's digest stands for.
func (c Carrier) Describe(ctx context.Context, name ref.Image) (api.Root, error) {
	c.Inventory.Ledger.Refresh(ctx, queryFor(name)) // its visibility may just have been found
	image, top, err := c.find(ctx, name)
	if err != nil {
		return api.Root{}, err
	}
	return api.Root{MediaType: top.MediaType, Size: top.Size, Public: image.Visibility == record.Public}, nil
}

func queryFor(name ref.Image) ledger.Query {
	return ledger.Query{Repo: name.Repository.String(), Digest: name.Digest}
}

func (c Carrier) find(ctx context.Context, name ref.Image) (*record.Image, record.Item, error) {
	for searched := false; ; searched = true {
		for _, image := range c.Inventory.Ledger.Listing(name.Repository.String(), name.Digest) {
			if top, listed := image.Find(name.Digest, true); listed {
				return image, top, nil
			}
		}
		if searched {
			return nil, record.Item{}, oci.Errorf(http.StatusNotFound, "MANIFEST_UNKNOWN", "the mesh does not have %s", name)
		}
		c.Inventory.Ledger.Search(ctx, queryFor(name))
	}
}

// below looks for an item under one manifest, and not in the rest of an index that lists that.
func below(image *record.Image, top record.Item, d digest.Digest) (record.Item, bool) {
	seen := map[digest.Digest]bool{}
	for queue := []record.Item{top}; len(queue) > 0; queue = queue[1:] {
		item := queue[0]
		if item.Digest == d {
			return item, !item.Foreign
		}
		if item.IsManifest() && !seen[item.Digest] {
			listing, _ := image.Listing(item.Digest)
			seen[item.Digest], queue = true, append(queue, listing.Items...)
		}
	}
	return record.Item{}, false
}

// Open reads a part of an image. What the mesh lacks comes from upstream, with the credentials.
func (c Carrier) Open(ctx context.Context, name ref.Image, part api.Part, credentials []oci.Credential) (io.ReadCloser, error) {
	image, top, err := c.find(ctx, name)
	if err != nil {
		return nil, err
	}
	want := fetch.Want{Repo: name.Repository, Image: image.Root.Digest, Public: image.Visibility == record.Public, Hints: c.Inventory.Hints(image)}
	for _, credential := range credentials {
		want.Logins = append(want.Logins, c.Origin.Logins(name.Repository, credential)[0])
	}
	want.Logins = append(want.Logins, c.Origin.Logins(name.Repository, oci.Credential{})...)

	item, listed := below(image, top, digest.Digest(part.Digest))
	if !listed {
		// It may belong to a platform that this mesh does not keep.
		if image, err = c.readManifests(ctx, want, image, top, digest.Digest(part.Digest)); image != nil {
			item, listed = below(image, top, digest.Digest(part.Digest))
		}
	}
	switch {
	case !listed && err != nil:
		return nil, err
	case !listed:
		return nil, oci.Errorf(http.StatusNotFound, "BLOB_UNKNOWN", "%.80q is no part of %s", part.Digest, name)
	case part.Offset < 0 || part.Offset > item.Size || part.Length != item.Size-part.Offset:
		return nil, oci.Errorf(http.StatusNotFound, "BLOB_UNKNOWN", "%s has %d bytes, and not %d after the first %d", item.Digest, item.Size, part.Length, part.Offset)
	}
	want.Item = item
	if _, read := image.Listing(item.Digest); item.IsManifest() && !read {
		// The caller asks for this manifest's blobs next.
		if err := c.readManifest(ctx, want); err != nil {
			return nil, err
		}
	}
	return c.Fetcher.Open(ctx, want, part.Offset, part.Length, func(metrics.Source, int) {})
}

// readManifests reads those of the image's manifests that the record lacks, until one lists d.
// Those at hand go first: whoever asks for a blob has just read its manifest through here.
func (c Carrier) readManifests(ctx context.Context, want fetch.Want, image *record.Image, top record.Item, d digest.Digest) (_ *record.Image, failure error) {
	id, tried := inventory.ID{Repo: want.Repo.String(), Digest: want.Image}, map[digest.Digest]bool{}
	for image != nil {
		var unread []record.Item
		for item := range image.Items() {
			if _, read := image.Listing(item.Digest); item.IsManifest() && !read && !tried[item.Digest] {
				unread = append(unread, item)
			}
		}
		if _, listed := below(image, top, d); listed || len(unread) == 0 {
			break
		}
		want.Item = unread[max(0, slices.IndexFunc(unread, c.Inventory.Has))]
		tried[want.Item.Digest] = true
		err := c.readManifest(ctx, want)
		if failure = err; err != nil && oci.StatusOf(err) != http.StatusNotFound {
			break
		}
		image = c.Inventory.Ledger.Image(id.Repo, id.Digest)
	}
	return image, failure
}

// readManifest adds what a manifest lists to its image's record.
func (c Carrier) readManifest(ctx context.Context, want fetch.Want) error {
	body, err := c.Fetcher.ReadAll(ctx, want, func(metrics.Source, int) {})
	if err != nil {
		return err
	}
	return c.Inventory.Record(inventory.ID{Repo: want.Repo.String(), Digest: want.Image}, want.Item, body)
}
