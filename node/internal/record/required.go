package record

import (
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"
	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
)

// Absence says that an image's source lacks an item that the image lists: the registry
// answered 404 for it, or it was not in the imported archive. It is void once the item has been fetched.
type Absence struct {
	Digest digest.Digest `cbor:"1,keyasint"`
	// CheckedAt is when the registry last said so. It is 0 if the registry has not been asked.
	CheckedAt Timestamp `cbor:"2,keyasint,omitempty"`
}

func (a Absence) id() digest.Digest { return a.Digest }

func (a Absence) merge(other Absence) Absence {
	return Absence{Digest: a.Digest, CheckedAt: max(a.CheckedAt, other.CheckedAt)}
}

// Absence reports whether the image's source is known to lack an item.
func (i *Image) Absence(item Item) (Absence, bool) {
	absence, found := find(i.Absences, item.Digest, Absence.id)
	return absence, found && !item.Verified
}

// MayLack reports whether the image is of use without an item. It is not without its root or one of the
// root's own blobs, and an item that has been fetched before belongs to it whatever its source has now.
func (i *Image) MayLack(item Item) bool {
	if item.Verified || item.Digest == i.Root.Digest {
		return false
	}
	everyoneNeeds := func(listed Item) bool { return listed.Digest == item.Digest && !listed.isChosenByPlatform() }
	ofRoot, _ := i.Listing(i.Root.Digest)
	return !slices.ContainsFunc(ofRoot.Items, everyoneNeeds)
}

func (i *Image) isAbsent(item Item) bool {
	_, absent := i.Absence(item)
	return absent
}

// isUnavailable reports whether an entry of an index cannot be pulled, because the source lacks it or one of its blobs.
func (i *Image) isUnavailable(entry Item) bool {
	if len(i.Absences) == 0 {
		return false
	}
	listing, _ := i.Listing(entry.Digest)
	return i.isAbsent(entry) || slices.ContainsFunc(listing.Items, func(item Item) bool {
		return !item.IsManifest() && !item.Foreign && i.isAbsent(item)
	})
}

// Required returns what nodes of these platforms may ask for, each manifest before its content. It leaves out the
// entries of an index that the image's source lacks. known is false while some of the manifests have not been read.
func (i *Image) Required(platforms ...string) (items []Item, known bool) {
	found := i.walk(platforms)
	return found.items, !found.unread
}

// MissingPlatforms returns those of the platforms for which the index has an entry that the image's source lacks.
func (i *Image) MissingPlatforms(platforms []string) []string {
	if len(i.Absences) == 0 {
		return nil
	}
	var missing []string
	for _, platform := range platforms {
		if i.walk([]string{platform}).platformMissing {
			missing = append(missing, platform)
		}
	}
	return missing
}

// itemKey tells a manifest from a blob with the same bytes, which an artifact may list as a layer.
type itemKey struct {
	digest     digest.Digest
	isManifest bool
}

func (it Item) key() itemKey { return itemKey{it.Digest, it.IsManifest()} }

// walkResult is what some platforms need of an image.
type walkResult struct {
	items  []Item
	listed map[itemKey]bool
	// unread is set if one of the manifests in items has not been read.
	unread bool
	// platformMissing is set if an entry for one of the platforms was left out because the source lacks it.
	platformMissing bool
}

func (i *Image) walk(platforms []string) walkResult {
	result := walkResult{items: []Item{i.Root}, listed: map[itemKey]bool{i.Root.key(): true}}
	for next := 0; next < len(result.items); next++ {
		parent := result.items[next]
		if !parent.IsManifest() {
			continue
		}
		listing, read := i.Listing(parent.Digest)
		result.unread = result.unread || !read
		chosen := listing.choose(platforms)
		for _, item := range listing.Items {
			switch {
			case result.listed[item.key()] || item.Foreign:
			case item.isChosenByPlatform() && !chosen[item.Digest]:
			case item.isChosenByPlatform() && i.isUnavailable(item):
				result.platformMissing = result.platformMissing || item.Platform != ""
			default:
				result.listed[item.key()] = true
				result.items = append(result.items, item)
			}
		}
	}
	return result
}

// isChosenByPlatform tells an index's entries from the blobs that everybody who reads a manifest needs.
func (it Item) isChosenByPlatform() bool { return it.IsManifest() || it.Platform != "" }

func (l Listing) choose(platforms []string) map[digest.Digest]bool {
	var entries []manifest.Descriptor
	for _, item := range l.Items {
		if item.isChosenByPlatform() {
			entries = append(entries, manifest.Descriptor{Digest: item.Digest, Platform: item.Platform})
		}
	}
	if entries == nil {
		return nil
	}
	chosen := map[digest.Digest]bool{}
	for _, platform := range platforms {
		for _, entry := range manifest.Choose(platform, entries) {
			chosen[entry.Digest] = true
		}
	}
	return chosen
}

// Extras returns the items that belong to a replica although none of the platforms needs them: whatever
// has been fetched of other platforms, variants and attestations, and of foreign layers.
//
// A runtime skips the layers that it has unpacked before. So once any layer of a manifest has been
// fetched, all its blobs belong. A manifest and its config alone, which scanners read, do not bring the layers.
func (i *Image) Extras(platforms ...string) []Item {
	listed := i.walk(platforms).listed
	needed := func(item Item) bool { return listed[item.key()] }
	added := map[itemKey]bool{}
	var extras []Item
	for _, listing := range i.Listings {
		layers := listing.Items[min(1, len(listing.Items)):]
		inUse := slices.ContainsFunc(layers, func(item Item) bool { return item.Verified && !item.isChosenByPlatform() && !needed(item) })
		for _, item := range listing.Items {
			completesManifest := inUse && !item.isChosenByPlatform() && !item.Foreign && !i.isAbsent(item)
			if (item.Verified || completesManifest) && !needed(item) && !added[item.key()] {
				added[item.key()] = true
				extras = append(extras, item)
			}
		}
	}
	return extras
}

// ExtrasMark is what a ReplicaStatus lists after its platforms to say that the replica has these extras. It changes
// whenever the extras do, so a status written before an item was pulled does not pass for one that includes it.
func ExtrasMark(extras []Item) string {
	var sum uint64
	for _, item := range extras {
		sum += xxhash.Sum64String(item.Digest.String())
	}
	return fmt.Sprintf("+%016x", sum)
}
