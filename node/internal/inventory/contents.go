package inventory

import (
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// Contents is what a complete replica of an image consists of.
type Contents struct {
	// Platforms are the kept platforms, and Needed is what their nodes may ask for.
	Platforms []string
	Needed    []record.Item
	// Known is false while some of the needed manifests have not been read.
	Known bool
	// Extras are the other items that have been pulled.
	Extras []record.Item
}

// Items returns the needed items, then the extras.
func (c Contents) Items() []record.Item { return slices.Concat(c.Needed, c.Extras) }

// Marks returns what the claim of a complete replica lists.
func (c Contents) Marks() []string {
	if len(c.Extras) == 0 {
		return c.Platforms
	}
	return append(slices.Clone(c.Platforms), record.ExtrasMark(c.Extras))
}

// ExactReplicas reports whether all peers count extras and leave out what the registry lacks.
func (inv *Inventory) ExactReplicas() bool {
	return inv.Mesh.View().Shared.Has(capability.ExactReplicas)
}

// Contents works out what a complete replica of the image has.
func (inv *Inventory) Contents(image *record.Image) Contents {
	contents := Contents{Platforms: inv.KeptPlatforms()}
	contents.Needed, contents.Known = image.Needs(contents.Platforms...)
	if inv.ExactReplicas() {
		contents.Extras = image.Extras(contents.Platforms...)
	}
	return contents
}

// HasAll reports whether every item is stored and is the repository's to serve.
func (inv *Inventory) HasAll(items []record.Item) bool {
	return !slices.ContainsFunc(items, func(item record.Item) bool { return !inv.Has(item) })
}

// Covered returns the kept platforms for which this peer has all of the image.
func (inv *Inventory) Covered(image *record.Image) []string {
	return slices.DeleteFunc(slices.Clone(inv.KeptPlatforms()), func(platform string) bool {
		items, known := image.Needs(platform)
		return !known || !inv.HasAll(items)
	})
}

// heldMarks returns those of the contents' marks that this peer's store satisfies.
func (inv *Inventory) heldMarks(image *record.Image, contents Contents) []string {
	marks := inv.Covered(image)
	// Readers take any mark to mean that some platform is complete, so the extras are never listed alone.
	if len(marks) > 0 && len(contents.Extras) > 0 && inv.HasAll(contents.Extras) {
		marks = append(marks, record.ExtrasMark(contents.Extras))
	}
	return marks
}
