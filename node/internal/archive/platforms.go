package archive

import (
	"maps"
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/layout"
)

// worthKeeping reports whether the content received serves the kept platforms: all that
// the image is built for, or else at least one of them.
func worthKeeping(image *record.Image, kept []string, received func(digest.Digest) bool) bool {
	lacking := false
	for _, platform := range kept {
		items, known := image.Needs(platform)
		whole := known && !slices.ContainsFunc(items, func(item record.Item) bool { return !received(item.Digest) })
		// A platform that the image is not built for needs only the index, and is no reason to keep it.
		hasBlobs := slices.ContainsFunc(items, func(item record.Item) bool { return !item.IsManifest() })
		if whole && hasBlobs {
			return true
		}
		lacking = lacking || !whole
	}
	return !lacking
}

// absences returns the update that marks what the archive lacked of an image, so that no replica waits for it.
// It covers every platform, since a node of another may join while the registry is out of reach.
func absences(image *record.Image) *record.Image {
	absent := map[digest.Digest]bool{}
	for item := range image.Items() {
		if !item.Foreign && image.MayLack(item) {
			absent[item.Digest] = true
		}
	}
	update := &record.Image{Root: image.Root}
	for _, d := range slices.Sorted(maps.Keys(absent)) {
		update.Absences = append(update.Absences, record.Absence{Digest: d})
	}
	return update
}

// CanComplete reports whether the live peers together have all that a replica of an imported image needs. They do not
// if the archive lacked a kept platform that the mesh has lost, or that peers of the first release wait for.
func (a Archiver) CanComplete(entry layout.Image) bool {
	image := a.Inventory.Ledger.Image(entry.Name.Repository.String(), entry.Name.Digest)
	if image == nil {
		return false
	}
	view := a.Inventory.Mesh.View()
	for _, platform := range a.Inventory.KeptPlatforms() {
		held := func(claim record.Claim) bool {
			return claim.Covers([]string{platform}) && view.Member(claim.Peer).Live()
		}
		if !slices.ContainsFunc(image.Claims, held) {
			return false
		}
	}
	return true
}
