package ingest

import (
	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// Draft is the record of an image that is being imported, which no other peer sees yet. If it were
// published early, replication would fetch the rest from upstream. It is for one goroutine at a time.
type Draft struct {
	image *record.Image
	// releases let the stored items be evicted again.
	releases []func()
}

// NewDraft starts from what is known of an image. The Draft must be closed.
func NewDraft(image *record.Image) *Draft { return &Draft{image: image} }

// Image implements Record.
func (d *Draft) Image() *record.Image { return d.image }

// AddListing implements Record.
func (d *Draft) AddListing(item record.Item, body []byte) error {
	update, err := ListingUpdate(d.image, item, body)
	d.image = d.image.Merge(update)
	return err
}

// AddListings adds those of the manifests that the image lists, at any depth.
func (d *Draft) AddListings(manifests map[digest.Digest][]byte) error {
	for item := range d.image.Items() {
		if _, read := d.image.Listing(item.Digest); item.IsManifest() && !read && manifests[item.Digest] != nil {
			if err := d.AddListing(item, manifests[item.Digest]); err != nil {
				return err
			}
			return d.AddListings(manifests)
		}
	}
	return nil
}

// MarkStored records that an item has been verified and stored. release is called by Close.
func (d *Draft) MarkStored(item record.Item, release func()) {
	d.image = d.image.Merge(d.image.VerifiedUpdate(item.Digest))
	d.releases = append(d.releases, release)
}

// Close lets the stored items be evicted, unless the image has been published with a replica on this peer.
func (d *Draft) Close() {
	for _, release := range d.releases {
		release()
	}
}
