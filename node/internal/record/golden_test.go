package record

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

// goldenEntries has each kind with every field set, and with the optional ones left out.
func goldenEntries() map[string]Entry {
	const repo, at = "docker.io/library/nginx", Timestamp(1_700_000_000_000)
	root := Item{Digest: digest.FromString("index"), Size: 512, MediaType: "application/vnd.oci.image.index.v1+json", Verified: true}
	items := []Item{
		{Digest: digest.FromString("manifest"), Size: 400, MediaType: "application/vnd.oci.image.manifest.v1+json", Platform: "linux/arm/v7"},
		{Digest: digest.FromString("layer"), Size: 5 << 30, Foreign: true, Verified: true},
	}
	return map[string]Entry{
		"image": {Repo: repo, Image: &Image{
			Root: root, Listings: []Listing{{Of: root.Digest, Items: items}}, Visibility: Public,
			Replicas:      []ReplicaStatus{{Peer: "node-1", Updated: at + 1, Present: true, Platforms: "linux/amd64,linux/arm64", Migrating: true}},
			ReplicaCutoff: at, LastUsed: at + 2, EvictedAt: at + 3, NotFoundAt: at + 4, FoundAt: at + 5,
		}},
		"tag": {Repo: repo, Tag: &Tag{
			Name: "1.27", History: []Move{{Version: 2, Time: int64(at), Writer: "node-1", Digest: root.Digest}}, CheckedAt: at + 1,
		}},
		"grants": {Repo: repo, Grants: &Grants{All: []Grant{{CredentialHash: "hash", Updated: at, Revoked: true, NotFound: []string{"1.28"}}}}},
		"list":   {Repo: repo, List: &List{ID: "tags", Updated: at, Status: 200, Body: []byte("1.27\n1.28")}},
		"pins": {Pins: &PinSet{
			Owner: "cli", Version: 3, Time: at, Pins: []Pin{{Repo: repo, Tag: "1.27", Digest: root.Digest, Replicas: -1}},
		}},

		"image-sparse": {Repo: repo, Image: &Image{
			Root: Item{Digest: root.Digest, MediaType: root.MediaType}, Listings: []Listing{{Of: root.Digest}}, Replicas: []ReplicaStatus{{Peer: "node-1"}},
		}},
		"image-bare":    {Repo: repo, Image: &Image{Root: root}},
		"tag-sparse":    {Repo: repo, Tag: &Tag{Name: "1.27", History: []Move{{Digest: root.Digest}}}},
		"grants-sparse": {Repo: repo, Grants: &Grants{All: []Grant{{}}}},
		"list-sparse":   {Repo: repo, List: &List{}},
		"pins-sparse":   {Pins: &PinSet{Owner: "cli", Pins: []Pin{{Repo: repo}}}},
		"pins-bare":     {Pins: &PinSet{Owner: "cli"}},
	}
}

func TestGoldenEntries(t *testing.T) {
	var hashes []string
	for name, entry := range goldenEntries() {
		released := golden.CBOR(t, name, entry)
		assert.Equal(t, released, entry.Encode(), name)
		decoded, err := Decode(released)
		require.NoError(t, err, name)
		assert.Equal(t, entry, decoded, name)
		hashes = append(hashes, fmt.Sprintf("%s: key %q, hash %016x, merged %016x\n", name, decoded.Key(), decoded.Hash(), Merge(decoded, entry).Hash()))
	}
	slices.Sort(hashes)
	golden.Equal(t, "hashes", strings.Join(hashes, ""))
}

func TestGoldenAbsences(t *testing.T) {
	entry := goldenEntries()["image-bare"]
	entry.Image.Absences = []Absence{{Digest: digest.FromString("manifest"), CheckedAt: 1_700_000_000_000}}
	golden.CBOR(t, "image-absences", entry)
	hashes := entry.Hashes()
	golden.Equal(t, "image-absences-hashes", fmt.Sprintf("%016x", hashes[:SchemaSamples]))
	golden.Equal(t, "extras-mark", ExtrasMark([]Item{{Digest: digest.FromString("manifest")}, {Digest: digest.FromString("layer")}}))
}

func TestGoldenSamples(t *testing.T) {
	bare := goldenEntries()["image-bare"]
	entry := goldenEntries()["image-bare"]
	entry.Image.Trim = &Trim{Before: 1_700_000_000_000, Except: []string{"node-1"}}
	entry.Image.SoughtAt = 1_700_000_000_001
	golden.CBOR(t, "image-trim", entry)
	golden.Equal(t, "image-trim-hashes", fmt.Sprintf("%016x", entry.Hashes()))
	assert.Equal(t, bare.Hash(), entry.Hash(), "a released peer would never agree")
	bare.Image = bare.Image.WithUnlisted(ReplicaStatus{Peer: "node-1", Updated: 1_700_000_000_000, Present: true})
	golden.Equal(t, "image-unlisted-on-disk", bare.EncodeForDisk())
}

func TestGoldenMerges(t *testing.T) {
	entries := goldenEntries()
	for _, kind := range []string{"image", "tag", "grants", "pins"} {
		golden.Equal(t, kind+"-merged", Merge(entries[kind+"-sparse"], entries[kind]).Encode())
	}
}

func TestGoldenNumbers(t *testing.T) {
	golden.CBOR(t, "kinds", []Kind{KindImage, KindTag, KindGrants, KindList, KindPins})
	golden.CBOR(t, "visibilities", []Visibility{Unknown, Private, Public})
}
