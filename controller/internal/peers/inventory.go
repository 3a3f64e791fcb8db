package peers

import (
	"sync/atomic"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// LatestInventory is where package poll publishes each Inventory for the rest of the controller. It holds nil before the first poll.
type LatestInventory = atomic.Pointer[Inventory]

// Inventory is what the mesh held at one poll. It is immutable. A nil Inventory has no images.
type Inventory struct {
	Images []api.Image
	// Partial means that so many peers did not answer that the mesh may have images that are not listed.
	Partial bool
	// Stale means that no peer has answered for a while, so this is only what was last known.
	Stale bool
	// Peers counts the live peers, which is the most replicas that an image can have.
	Peers int

	byName map[string]*api.Image
}

// NewInventory indexes what a peer reported.
func NewInventory(images api.Images, status api.Status) *Inventory {
	v := &Inventory{Images: images.Images, Partial: len(images.Silent) > 0, byName: map[string]*api.Image{}}
	for _, peer := range status.Peers {
		if peer.State == "alive" {
			v.Peers++
		}
	}
	for i := range v.Images {
		row := &v.Images[i]
		parsed, err := ref.Parse(row.Name)
		if err != nil {
			continue
		}
		v.byName[row.Name] = row
		for _, d := range append([]string{row.Digest}, row.Manifests...) {
			if name := parsed.Repository.String() + "@" + d; v.byName[name] == nil {
				v.byName[name] = row
			}
		}
	}
	return v
}

// ImageName spells an image as the mesh does: with its digest if it has one, and otherwise with its tag.
func ImageName(image ref.Image) string {
	if image.Digest != "" {
		return image.Repository.String() + "@" + image.Digest.String()
	}
	return image.Repository.String() + ":" + image.Reference()
}

// Find returns the mesh's entry for an image, or nil. If several tags have the image's digest, it prefers the image's own tag.
func (v *Inventory) Find(image ref.Image) *api.Image {
	if v == nil {
		return nil
	}
	row := v.byName[ImageName(image)]
	if row != nil && image.Digest != "" && image.Tag != "" {
		tagged := v.byName[ImageName(ref.Image{Repository: image.Repository, Tag: image.Tag})]
		if tagged != nil && tagged.Digest == row.Digest {
			return tagged
		}
	}
	return row
}

// Holds reports whether a live peer has the whole image.
func (v *Inventory) Holds(image ref.Image) bool {
	row := v.Find(image)
	return row != nil && len(row.Holders) > 0
}
