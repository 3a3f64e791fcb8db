package api

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func goldenJSON[T any](t *testing.T, name string, value T) {
	t.Helper()
	text, err := json.Marshal(value)
	require.NoError(t, err)
	var decoded T
	require.NoError(t, json.Unmarshal([]byte(golden.Equal(t, name+".json", string(text))), &decoded))
	assert.Equal(t, value, decoded)
}

func TestGoldenShards(t *testing.T) {
	image := Image{Name: "docker.io/library/nginx:1.27", Digest: "sha256:ab", Holders: []string{"node-1"}, HolderCount: 40, Wanted: 3}
	shard := Shard{Repository: "docker.io/library/nginx", Rank: 1, Version: "9f", Images: []Image{image}}
	goldenJSON(t, "shards", Shards{Peers: 50, Shards: []Shard{shard}})
}

func TestGoldenSealedRequests(t *testing.T) {
	const image = "docker.io/library/nginx:1.27"
	pins := []Pin{{Image: image, Copies: AllPeers}}
	logins := []Login{{Username: "user", Password: "password"}}
	part := Part{Digest: "sha256:ab", Offset: 4, Length: 9}
	root := Root{MediaType: "application/vnd.oci.image.index.v1+json", Size: 512, Public: true}
	goldenJSON(t, "pin-set", PinSet{Owner: "cli", Version: 3, Pins: pins})
	goldenJSON(t, "pin-change", PinChange{Owner: "cli", Add: pins, Remove: []string{image}})
	goldenJSON(t, "fetch", FetchRequest{Image: image, Username: "user", Password: "password"})
	goldenJSON(t, "drain", DrainRequest{Draining: true})
	goldenJSON(t, "evict", EvictRequest{Image: image})
	goldenJSON(t, "part", PartRequest{Image: image, Part: part, Logins: logins})
	goldenJSON(t, "adoption", Adoption{Image: image, Root: root, Logins: logins})
	goldenJSON(t, "adoption-step", AdoptionStep{Need: &part, Failure: "it failed", NoRoom: true})
	// A path is part of what request authentication covers.
	golden.Equal(t, "carry-paths", strings.Join([]string{DescribePath, PartPath, AdoptPath, AdoptReplyPath}, "\n"))
}
