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
		items, known := image.Required(platform)
		complete := known && !slices.ContainsFunc(items, func(item record.Item) bool { return !received(item.Digest) })
		// A platform that the image is not built for needs only the index, and is no reason to keep it.
		hasBlobs := slices.ContainsFunc(items, func(item record.Item) bool { return !item.IsManifest() })
		if complete && hasBlobs {
			return true
		}
		lacking = lacking || !complete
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
func (a *Archiver) CanComplete(entry layout.Image) bool {
	image := a.Records.Image(record.ImageID{Repo: entry.Name.Repository.String(), Digest: entry.Name.Digest})
	return image != nil && !slices.ContainsFunc(a.Assessor.KeptPlatforms(), func(platform string) bool {
		return !a.Assessor.HasLiveReplica(image, platform)
	})
}
