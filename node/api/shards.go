package api

import (
	"context"
	"net/url"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// ShardOwners is how many peers own each repository's records: the first in its rendezvous order.
	ShardOwners = 5
	// ListedHolders is the most holders that an image of a Shard names.
	ListedHolders = 16
)

// Shards is served at GET /status/shards. A peer answers from its own records, and calls no other.
type Shards struct {
	// Peers counts the live peers that take replicas.
	Peers int `json:"peers"`
	// Shards are those that the peer owns and that have an image, sorted by repository.
	Shards []Shard `json:"shards"`
}

// Shard is what one shard owner's records say of one repository.
type Shard struct {
	Repository string `json:"repository"`
	// Rank is the peer's place among the shard's owners, from 0.
	Rank int `json:"rank"`
	// Version is a checksum of Images, so owners that agree report the same.
	Version string `json:"version"`
	// Images is set only for a repository that the request names. Each has a HolderCount, and at most ListedHolders holders.
	Images []Image `json:"images,omitempty"`
}

// Replicas counts the image's holders, whether or not Holders names them all.
func (i *Image) Replicas() int { return max(i.HolderCount, len(i.Holders)) }

// FewHolders returns at most ListedHolders of the holders, sorted. The digest decides which,
// so that one peer's coming or going changes the choice for few images.
func (i *Image) FewHolders() []string {
	few := rank.First(i.Digest, i.Holders, ListedHolders)
	slices.Sort(few)
	return few
}

// Shards lists the shards that the peer owns. Given repositories, it lists only those, with their images.
// A peer of the first release answers with the status 404.
func (c *Client) Shards(ctx context.Context, repositories ...string) (Shards, error) {
	return read[Shards](ctx, c, "/status/shards?"+url.Values{"repository": repositories}.Encode())
}
