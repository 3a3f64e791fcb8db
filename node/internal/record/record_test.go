package record

import (
	"encoding/hex"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const manifestType = "application/vnd.oci.image.manifest.v1+json"

func d(name string) digest.Digest { return digest.FromString(name) }

// Values come from small ranges, so that updates collide and tie.
func randomEntry(r *rand.Rand, kind Kind) Entry {
	stamp, coin := func() Timestamp { return Timestamp(r.IntN(4)) }, func() bool { return r.IntN(2) == 0 }
	name := func(n int) string { return fmt.Sprint(r.IntN(n)) }
	var unknown unknownFields
	if coin() {
		unknown = unknownFields{int64(90 + r.IntN(3)): {byte(r.IntN(3))}}
	}
	e := Entry{Repo: "r"}
	switch kind {
	case KindImage:
		e.Image = &Image{
			Root: Item{Digest: d("root"), MediaType: name(2), Verified: coin()}, Visibility: Visibility(r.IntN(3)),
			ReplicaCutoff: stamp() / 2, LastUsed: stamp(), EvictedAt: stamp(), NotFoundAt: stamp(), FoundAt: stamp(),
			Listings: []Listing{{Of: d(name(3)), Items: []Item{{Digest: d("a"), Verified: coin()}, {Digest: d(name(2)), Verified: coin()}}}},
			Replicas: []ReplicaStatus{{Peer: name(3), Updated: stamp(), Present: coin(), Platforms: name(2), Migrating: coin()}},
			Absences: []Absence{{Digest: d(name(3)), CheckedAt: stamp()}},
			SoughtAt: stamp(),
			unknown:  unknown,
		}
		if coin() {
			e.Image.Trim = &Trim{Before: stamp(), Except: []string{name(3)}}
		}
	case KindTag:
		e.Tag = &Tag{Name: "t", CheckedAt: stamp(), unknown: unknown}
		for range 1 + r.IntN(6) {
			e.Tag.History = append(e.Tag.History, Move{Version: uint64(r.IntN(9)), Time: int64(stamp()), Writer: name(2), Digest: d(name(32))})
		}
	case KindGrants:
		e.Grants = &Grants{All: []Grant{{CredentialHash: name(3), Updated: stamp(), Revoked: coin(), NotFound: []string{name(2)}}}, unknown: unknown}
	case KindList:
		e.List = &List{ID: "l", Updated: stamp(), Status: r.IntN(2), Body: []byte(name(2)), unknown: unknown}
	case KindPins:
		e = Entry{Pins: &PinSet{Owner: "o", Version: uint64(r.IntN(3)), Time: stamp(), Pins: []Pin{{Repo: name(2), Replicas: r.IntN(2)}}, unknown: unknown}}
	}
	return e
}

func mergeAll(updates []Entry) (merged Entry) {
	for _, update := range updates {
		merged = Merge(merged, update)
	}
	return merged
}

func TestPeersAgreeWhateverTheOrderRepeatsAndGrouping(t *testing.T) {
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 0))
		updates := make([]Entry, 2+r.IntN(12))
		for i := range updates {
			updates[i] = randomEntry(r, KindImage+Kind(seed%5))
		}
		before := updates[0].Hash()
		want := mergeAll(updates)

		repeated := slices.Concat(updates, updates[:r.IntN(len(updates))])
		r.Shuffle(len(repeated), func(i, j int) { repeated[i], repeated[j] = repeated[j], repeated[i] })
		cut := 1 + r.IntN(len(repeated)-1)
		relayed, err := Decode(mergeAll(repeated[cut:]).Encode())
		require.NoError(t, err)
		got := Merge(mergeAll(repeated[:cut]), relayed)

		require.Equal(t, want.Encode(), got.Encode(), "seed %d", seed)
		require.Equal(t, want.Hash(), Merge(want, want).Hash(), "seed %d", seed)
		require.Equal(t, before, updates[0].Hash(), "an update was changed in place")
	}
}

func TestNeedsFollowsPlatformsAndSkipsForeignLayers(t *testing.T) {
	child := func(platform string) Item {
		return Item{Digest: d(platform), MediaType: manifestType, Platform: platform}
	}
	image := Merge(Entry{}, Entry{Image: &Image{Root: Item{Digest: d("index"), MediaType: "index"}, Listings: []Listing{
		{Of: d("index"), Items: []Item{child("linux/amd64"), child("linux/arm64"), child("unknown/unknown")}},
		{Of: d("linux/amd64"), Items: []Item{{Digest: d("layer")}, {Digest: d("layer")}, {Digest: d("foreign"), Foreign: true}}},
	}}}).Image
	items, known := image.Required("linux/amd64")
	assert.True(t, known)
	assert.Equal(t, []Item{image.Root, child("linux/amd64"), {Digest: d("layer")}}, items)
	_, known = image.Required("linux/arm64")
	assert.False(t, known)
	assert.Equal(t, 1, image.Depth(d("linux/arm64")))

	proven := image.Merge(image.VerifiedUpdate(d("layer")))
	layer, _ := proven.Find(d("layer"), false)
	assert.True(t, layer.Verified)
	assert.Nil(t, proven.VerifiedUpdate(d("layer")))
}

func TestTheLargestPinWinsElseTheDefault(t *testing.T) {
	one, open := DemandOf("a", Pin{Replicas: 1}), DemandOf("b", Pin{})
	assert.Equal(t, 3, Demand{}.Wanted(3))
	assert.Equal(t, 1, one.Wanted(3))
	assert.Equal(t, 3, one.Add(open).Wanted(3))
	assert.Equal(t, 5, open.Add(DemandOf("c", Pin{Replicas: 5})).Wanted(3))
}

// What one release has stored, every later one must read.
func TestTheEncodingIsStable(t *testing.T) {
	e := Entry{Repo: "r", Tag: &Tag{Name: "v1", CheckedAt: 5, History: []Move{{Version: 1, Time: 2, Writer: "n", Digest: "d"}}}}
	assert.Equal(t, "a201617203a3016276310281a40101020203616e0461640305", hex.EncodeToString(e.Encode()))
}

func FuzzDecode(f *testing.F) {
	for kind := KindImage; kind <= KindPins; kind++ {
		f.Add(randomEntry(rand.New(rand.NewPCG(1, 1)), kind).Encode())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		e, err := Decode(data)
		if err != nil {
			return
		}
		merged := Merge(Entry{}, e)
		require.Equal(t, e.Key(), merged.Key())
		require.Equal(t, merged.Hash(), Merge(merged, e).Hash())
		if e.Image != nil {
			items, _ := merged.Image.Required("linux/amd64")
			require.NotEmpty(t, items)
		}
	})
}
