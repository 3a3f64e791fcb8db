package record

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// twoPlatforms is an index whose manifests have been read, each with a config and two layers.
func twoPlatforms() *Image {
	image := &Image{Root: Item{Digest: d("index"), MediaType: "index"}, Listings: []Listing{{Of: d("index")}}}
	for _, arch := range []string{"amd64", "arm64"} {
		image.Listings[0].Items = append(image.Listings[0].Items, Item{Digest: d(arch), MediaType: manifestType, Platform: "linux/" + arch})
		image.Listings = append(image.Listings, Listing{Of: d(arch), Items: []Item{
			{Digest: d(arch + " config")}, {Digest: d(arch + " base")}, {Digest: d(arch + " app")}, {Digest: d(arch + " foreign"), Foreign: true},
		}})
	}
	return image.Merge(image)
}

func fetched(image *Image, names ...string) *Image {
	for _, name := range names {
		image = image.Merge(image.VerifiedUpdate(d(name)))
	}
	return image
}

func lacking(image *Image, name string) *Image {
	return image.Merge(&Image{Root: image.Root, Absences: []Absence{{Digest: d(name)}}})
}

func assertItems(t *testing.T, items []Item, names ...string) {
	t.Helper()
	var want, got []string
	for _, name := range names {
		want = append(want, d(name).String())
	}
	for _, item := range items {
		got = append(got, item.Digest.String())
	}
	assert.ElementsMatch(t, want, got, "want %q", names)
}

func TestExtrasAreWhatWasFetchedBeyondTheKeptPlatforms(t *testing.T) {
	extras := func(names ...string) []Item { return fetched(twoPlatforms(), names...).Extras("linux/amd64") }
	assertItems(t, extras("amd64", "amd64 config", "amd64 base"))
	assertItems(t, extras("amd64 foreign"), "amd64 foreign")
	assertItems(t, extras("arm64", "arm64 config"), "arm64", "arm64 config")
	assertItems(t, extras("arm64", "arm64 app"), "arm64", "arm64 config", "arm64 base", "arm64 app")
	assert.NotEqual(t, ExtrasMark(extras("arm64")), ExtrasMark(extras("arm64", "arm64 config")))
}

func TestAPlatformThatLacksAnythingIsMissingUntilThatIsFetched(t *testing.T) {
	kept := []string{"linux/amd64", "linux/arm64"}
	for _, name := range []string{"arm64", "arm64 base"} {
		image := lacking(twoPlatforms(), name)
		assert.Equal(t, []string{"linux/arm64"}, image.MissingPlatforms(kept))
		items, _ := image.Required(kept...)
		assertItems(t, items, "index", "amd64", "amd64 config", "amd64 base", "amd64 app")
		assert.Empty(t, fetched(image, name).MissingPlatforms(kept))
	}
	assert.Empty(t, lacking(twoPlatforms(), "arm64 foreign").MissingPlatforms(kept))
}
