package record

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

// MaxItems bounds the manifests and blobs that one image's record lists.
const MaxItems = 16384

const maxTextLength = 255

// defaultManifestType stands in for the media type of an index's entry that has none.
const defaultManifestType = "application/vnd.oci.image.manifest.v1+json"

// Item is a manifest or a blob of an image.
type Item struct {
	Digest digest.Digest `cbor:"1,keyasint"`
	Size   int64         `cbor:"2,keyasint"`
	// MediaType is set for manifests, and only for them.
	MediaType string `cbor:"3,keyasint,omitempty"`
	Platform  string `cbor:"4,keyasint,omitempty"`
	// Foreign marks a layer that the registry need not have.
	Foreign bool `cbor:"5,keyasint,omitempty"`
	// Verified means that the item has been fetched for this image, so the repository is known to have
	// these bytes. Until then a manifest has only listed the digest, which anybody can do.
	Verified bool `cbor:"6,keyasint,omitempty"`
}

// IsManifest tells manifests from blobs.
func (it Item) IsManifest() bool { return it.MediaType != "" }

// compare ignores Verified, which is merged separately.
func (it Item) compare(other Item) int {
	return cmp.Or(cmp.Compare(it.Digest, other.Digest), cmp.Compare(it.Size, other.Size), cmp.Compare(it.MediaType, other.MediaType),
		cmp.Compare(it.Platform, other.Platform), compareBool(it.Foreign, other.Foreign))
}

func (it Item) merge(other Item) Item {
	merged := greater(it, other, Item.compare)
	merged.Verified = it.Verified || other.Verified
	return merged
}

// Listing is what one manifest refers to.
type Listing struct {
	Of    digest.Digest `cbor:"1,keyasint"`
	Items []Item        `cbor:"2,keyasint,omitempty"`
}

// ListingOf records a parsed manifest.
func ListingOf(d digest.Digest, parsed manifest.Manifest) Listing {
	listing := Listing{Of: d}
	for _, child := range parsed.Children {
		item := Item{Digest: child.Digest, Size: child.Size, Platform: child.Platform}
		if mediaType := cmp.Or(child.MediaType, defaultManifestType); isManifestType(mediaType) {
			item.MediaType = mediaType
		}
		listing.Items = append(listing.Items, item)
	}
	for _, blob := range parsed.Blobs {
		listing.Items = append(listing.Items, Item{Digest: blob.Digest, Size: blob.Size, Foreign: blob.Foreign})
	}
	return listing
}

// isManifestType reports whether clients ask for an index's entry as a manifest. They ask for
// any other entry as a blob, such as the layers that an index of BuildKit's cache lists.
func isManifestType(mediaType string) bool {
	return strings.Contains(mediaType, ".manifest.") || strings.Contains(mediaType, ".index.")
}

func (l Listing) id() digest.Digest { return l.Of }

func (l Listing) merge(other Listing) Listing {
	// Two listings of one manifest differ only if two releases parsed it differently.
	if order := slices.CompareFunc(l.Items, other.Items, Item.compare); order != 0 {
		return greater(l, other, func(Listing, Listing) int { return order })
	}
	if slices.Equal(l.Items, other.Items) {
		return l
	}
	merged := Listing{Of: l.Of, Items: make([]Item, len(l.Items))}
	for i, item := range l.Items {
		merged.Items[i] = item.merge(other.Items[i])
	}
	return merged
}

// Items yields everything that the image is known to consist of, which may repeat an item.
func (i *Image) Items() iter.Seq[Item] {
	return func(yield func(Item) bool) {
		if !yield(i.Root) {
			return
		}
		for _, listing := range i.Listings {
			for _, item := range listing.Items {
				if !yield(item) {
					return
				}
			}
		}
	}
}

// Find looks for a manifest or a blob in the image.
func (i *Image) Find(d digest.Digest, isManifest bool) (Item, bool) {
	for item := range i.Items() {
		if item.Digest == d && item.IsManifest() == isManifest {
			return item, true
		}
	}
	return Item{}, false
}

// Before returns the items that come before an item in the first manifest that lists it.
func (i *Image) Before(d digest.Digest) []Item {
	for _, listing := range i.Listings {
		if at := slices.IndexFunc(listing.Items, func(item Item) bool { return item.Digest == d }); at >= 0 {
			return listing.Items[:at]
		}
	}
	return nil
}

// Parent returns the first manifest that lists a digest.
func (i *Image) Parent(d digest.Digest) (Item, bool) {
	for _, listing := range i.Listings {
		if slices.ContainsFunc(listing.Items, func(item Item) bool { return item.Digest == d }) {
			return i.Find(listing.Of, true)
		}
	}
	return Item{}, false
}

// Listing returns what a manifest refers to, if it has been read.
func (i *Image) Listing(of digest.Digest) (Listing, bool) {
	return find(i.Listings, of, Listing.id)
}

// VerifiedUpdate returns the update that marks a digest as verified, or nil if there is nothing to mark.
func (i *Image) VerifiedUpdate(d digest.Digest) *Image {
	update := &Image{Root: i.Root}
	update.Root.Verified = i.Root.Verified || i.Root.Digest == d
	unverified := func(item Item) bool { return item.Digest == d && !item.Verified }
	for _, listing := range i.Listings {
		if slices.ContainsFunc(listing.Items, unverified) {
			items := slices.Clone(listing.Items)
			for n := range items {
				items[n].Verified = items[n].Verified || items[n].Digest == d
			}
			update.Listings = append(update.Listings, Listing{Of: listing.Of, Items: items})
		}
	}
	if update.Root == i.Root && update.Listings == nil {
		return nil
	}
	return update
}

// Under returns a manifest, and all that it is known to list at any depth.
func (i *Image) Under(top Item) []Item {
	items := []Item{top}
	expanded := map[digest.Digest]bool{}
	for next := 0; next < len(items); next++ {
		if item := items[next]; item.IsManifest() && !expanded[item.Digest] {
			expanded[item.Digest] = true
			listing, _ := i.Listing(item.Digest)
			items = append(items, listing.Items...)
		}
	}
	return items
}

// Depth is how many indexes lie above a manifest.
func (i *Image) Depth(d digest.Digest) int {
	level := map[digest.Digest]bool{i.Root.Digest: true}
	depth := 0
	for ; !level[d] && len(level) > 0 && depth <= manifest.MaxDepth; depth++ {
		next := map[digest.Digest]bool{}
		for parent := range level {
			listing, _ := i.Listing(parent)
			for _, item := range listing.Items {
				next[item.Digest] = true
			}
		}
		level = next
	}
	return depth
}

// Validate refuses what could mislead a reader, or what other peers could not decode.
func (i *Image) Validate() error {
	if !i.Root.IsManifest() {
		return fmt.Errorf("image %.80q has no media type", i.Root.Digest)
	}
	for item := range i.Items() {
		if err := item.Digest.Validate(); err != nil || item.Size < 0 {
			return fmt.Errorf("invalid item %.80q of size %d", item.Digest, item.Size)
		}
		for _, text := range []string{item.MediaType, item.Platform} {
			if len(text) > maxTextLength || !utf8.ValidString(text) {
				return fmt.Errorf("the media type or platform %.80q is not text of at most %d bytes", text, maxTextLength)
			}
		}
	}
	return nil
}
