package replica

import (
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// Contents is what a complete replica of an image consists of.
type Contents struct {
	// Platforms are the kept platforms, and Required is what their nodes may ask for.
	Platforms []string
	Required  []record.Item
	// Known is false while some of the required manifests have not been read.
	Known bool
	// Extras are the other items that have been pulled.
	Extras []record.Item
}

// Items returns the required items, then the extras.
func (c Contents) Items() []record.Item { return slices.Concat(c.Required, c.Extras) }

// Marks returns what the status of a complete replica lists: the platforms, and a mark for the extras if there are any.
func (c Contents) Marks() []string { return withExtrasMark(c.Platforms, c.Extras) }

func withExtrasMark(platforms []string, extras []record.Item) []string {
	if len(extras) == 0 {
		return platforms
	}
	return append(slices.Clone(platforms), record.ExtrasMark(extras))
}

// ExactReplicas reports whether all peers count extras and leave out what the registry lacks.
func (a *Assessor) ExactReplicas() bool { return a.members.View().Shared.Has(capability.ExactReplicas) }

// Contents works out what a complete replica of the image has.
func (a *Assessor) Contents(image *record.Image) Contents {
	contents := Contents{Platforms: a.KeptPlatforms()}
	contents.Required, contents.Known = image.Required(contents.Platforms...)
	if a.ExactReplicas() {
		contents.Extras = image.Extras(contents.Platforms...)
	}
	return contents
}
