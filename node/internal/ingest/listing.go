package ingest

import (
	"net/http"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

// ListingUpdate returns the update that adds what a verified manifest lists to an image. It refuses an image past the mesh's limits.
func ListingUpdate(image *record.Image, item record.Item, body []byte) (*record.Image, error) {
	update := &record.Image{Root: image.Root}
	if _, known := image.Listing(item.Digest); known {
		return update, nil
	}
	parsed, err := manifest.Parse(item.MediaType, body)
	if err != nil {
		return nil, err
	}
	listing := record.ListingOf(item.Digest, parsed)
	count := len(listing.Items)
	for range image.Items() {
		count++
	}
	const cure = "the most that the mesh keeps; pull it from its registry"
	switch {
	case count > record.MaxItems:
		return nil, invalid("image %s has more than %d manifests and layers, %s", image.Root.Digest, record.MaxItems, cure)
	case len(parsed.Children) > 0 && image.Depth(item.Digest) >= manifest.MaxDepth:
		return nil, invalid("image %s nests indexes more than %d deep, %s", image.Root.Digest, manifest.MaxDepth, cure)
	}
	update.Listings = []record.Listing{listing}
	if err := update.Validate(); err != nil {
		return nil, invalid("manifest %s: %v", item.Digest, err)
	}
	return update, nil
}

func invalid(format string, args ...any) error {
	return oci.Errorf(http.StatusUnprocessableEntity, "MANIFEST_INVALID", format, args...)
}
