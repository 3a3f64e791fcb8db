package archive

import (
	"slices"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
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
