package metadata

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// searchWidth is how many peers in rendezvous order a search asks, and maxAnnouncers how many more from the DHT.
	searchWidth   = 32
	maxAnnouncers = 8
	// joinTimeout is how long a peer that has just started waits to meet the others before it relies on its own records.
	joinTimeout = 2 * time.Second
	// catchUpTime is how long a new shard owner may still lack records.
	catchUpTime = time.Minute
	// maxImagesPerDigest bounds the reply for a layer that many images share.
	maxImagesPerDigest = 8
)

// Query selects the records that one request needs. A repository's grants come with every reply.
type Query struct {
	// Repo is empty to select all pin sets.
	Repo string `cbor:"Repo"`
	// Tag selects the tag and the images that it has pointed at.
	Tag string `cbor:"Tag,omitempty"`
	// Digest selects the images that list it.
	Digest digest.Digest `cbor:"Digest,omitempty"`
	// Keys selects just these entries.
	Keys []record.Key `cbor:"Keys,omitempty"`
}

// QueryFor selects the records of an image name.
func QueryFor(name ref.Image) Query {
	return Query{Repo: name.Repository.String(), Tag: name.Tag, Digest: name.Digest}
}

type lookupRequest struct {
	Query Query `cbor:"Query"`
	// Have are the hashes of the entries that the caller already has.
	Have []uint64 `cbor:"Have"`
}

// Refresh merges what the shard owners have. The result is authoritative unless most
// of them did not answer, or one has joined too recently to have all records.
func (s *Store) Refresh(ctx context.Context, q Query) (authoritative bool) {
	s.awaitJoin(ctx)
	if owners, delegates := s.delegatesFor(q.Repo, s.mesh.View()); delegates {
		authoritative, _ = s.read(ctx, owners, q, reachOwners)
		return authoritative
	}
	return s.askOwners(ctx, q)
}

func (s *Store) askOwners(ctx context.Context, q Query) (authoritative bool) {
	view := s.mesh.View()
	owners := s.owners(q.Repo, view)
	answered := s.lookup(ctx, s.calls.lookup, q, responsive(view, owners))
	return 2*answered > len(owners) && caughtUp(view, owners)
}

func caughtUp(view *mesh.View, owners []string) bool {
	isNew := func(name string) bool { return time.Since(view.Member(name).Since) < catchUpTime }
	return len(owners) == len(view.Live) || !slices.ContainsFunc(owners, isNew)
}

// RefreshOrSearch is Refresh if that is authoritative, and Search otherwise.
func (s *Store) RefreshOrSearch(ctx context.Context, q Query) {
	s.awaitJoin(ctx)
	if owners, delegates := s.delegatesFor(q.Repo, s.mesh.View()); delegates {
		s.searchThroughOwner(ctx, owners, q, reachAuthoritative)
	} else {
		s.askOwnersOrAll(ctx, q)
	}
}

func (s *Store) askOwnersOrAll(ctx context.Context, q Query) {
	view := s.mesh.View()
	if !caughtUp(view, s.owners(q.Repo, view)) || !s.askOwners(ctx, q) {
		s.askAll(ctx, q)
	}
}

// Search is Refresh for when the shard owners may be new or gone. It also asks the peers that
// were shard owners before others joined, and those that have announced the repository in the DHT.
func (s *Store) Search(ctx context.Context, q Query) {
	if owners, delegates := s.delegatesFor(q.Repo, s.mesh.View()); delegates {
		s.searchThroughOwner(ctx, owners, q, reachAll)
	} else {
		s.askAll(ctx, q)
	}
}

func (s *Store) askAll(ctx context.Context, q Query) {
	view := s.mesh.View()
	peers := responsive(view, rank.First(q.Repo, view.Live, searchWidth))
	if len(view.Live) > searchWidth {
		finding, cancel := context.WithTimeout(ctx, searchTimeout)
		defer cancel()
		s.mesh.Find(finding, q.Repo, func(m mesh.Member) bool {
			if !slices.Contains(peers, m.Name) {
				peers = append(peers, m.Name)
			}
			return len(peers) < searchWidth+maxAnnouncers
		})
	}
	s.lookup(ctx, s.calls.lookup, q, peers)
}

// SearchSuspects asks the peers that Search leaves out because their last call timed out. It is a pull's last resort.
func (s *Store) SearchSuspects(ctx context.Context, q Query) {
	view := s.mesh.View()
	suspects := slices.DeleteFunc(rank.First(q.Repo, view.Live, searchWidth), func(name string) bool { return view.Member(name).Responsive() })
	s.lookup(ctx, s.calls.search, q, suspects)
}

// RefreshPins merges the pin sets of their shard owners, and reports whether most of those answered.
func (s *Store) RefreshPins(ctx context.Context) bool {
	s.awaitJoin(ctx)
	view := s.mesh.View()
	owners := ownersOf(pinShard, view)
	return 2*s.lookup(ctx, s.calls.search, Query{}, responsive(view, owners)) > len(owners)
}

// RefreshPinsFrom merges the pin sets of one peer, and reports whether it answered.
func (s *Store) RefreshPinsFrom(ctx context.Context, peer string) bool {
	return s.lookup(ctx, s.calls.search, Query{}, []string{peer}) > 0
}

// announce lets Search find this peer for a repository, in a mesh that is too large to ask everybody.
func (s *Store) announce(repo string) {
	if len(s.mesh.View().Live) > searchWidth/2 {
		s.mesh.Announce(repo)
	}
}

func (s *Store) awaitJoin(ctx context.Context) {
	select {
	case <-s.mesh.Introduced():
	case <-time.After(joinTimeout):
	case <-ctx.Done():
	}
}

// lookup merges what the peers have, and returns how many answered.
func (s *Store) lookup(ctx context.Context, method mesh.Method[lookupRequest, []record.Entry], q Query, peers []string) int {
	have := s.matching(q)
	view := s.mesh.View()
	answered := s.callEach(peers, func(peer string) error {
		request := lookupRequest{Query: q, Have: hashesOf(have, schemaWith(view.Member(peer)))}
		entries, err := mesh.Call(ctx, s.mesh, peer, method, request)
		s.Receive(entries...)
		return err
	})
	return len(answered)
}

func hashesOf(entries []*hashedEntry, schema record.Schema) []uint64 {
	var hashes []uint64
	for _, hashed := range entries {
		hashes = append(hashes, hashed.hashes[schema])
	}
	return hashes
}

func (s *Store) handleLookup(_ context.Context, from mesh.Member, request lookupRequest) ([]record.Entry, error) {
	return missingFrom(request.Have, s.matching(request.Query), schemaWith(from)), nil
}

// missingFrom returns the entries whose hashes are not among those that a peer has. It sorts have.
func missingFrom(have []uint64, entries []*hashedEntry, schema record.Schema) []record.Entry {
	var missing []record.Entry
	slices.Sort(have)
	for _, hashed := range entries {
		if _, found := slices.BinarySearch(have, hashed.hashes[schema]); !found {
			missing = append(missing, hashed.entry)
		}
	}
	return missing
}

func (s *Store) matching(q Query) []*hashedEntry {
	s.mu.Lock()
	defer s.mu.Unlock()
	shard := s.shards[q.Repo]
	if shard == nil {
		return nil
	}
	if q.Repo == pinShard {
		return slices.Collect(maps.Values(shard.entries))
	}
	ids := []entryID{{record.KindGrants, ""}}
	for _, key := range q.Keys {
		ids = append(ids, entryID{key.Kind, key.ID})
	}
	if tag := shard.entries[entryID{record.KindTag, q.Tag}]; tag != nil {
		ids = append(ids, entryID{record.KindTag, q.Tag})
		for _, move := range tag.entry.Tag.History {
			ids = append(ids, entryID{record.KindImage, move.Digest.String()})
		}
	}
	if q.Digest != "" {
		for _, image := range firstFew(s.imagesListing(q.Repo, q.Digest)) {
			ids = append(ids, entryID{record.KindImage, image.Root.Digest.String()})
		}
	}
	var found []*hashedEntry
	for _, id := range ids {
		if hashed := shard.entries[id]; hashed != nil {
			found = append(found, hashed)
		}
	}
	return found
}

// firstFew returns at most maxImagesPerDigest images. If any is public, one of those returned is.
func firstFew(images []*record.Image) []*record.Image {
	public := slices.IndexFunc(images, func(i *record.Image) bool { return i.Visibility == record.Public })
	if public >= maxImagesPerDigest {
		images[maxImagesPerDigest-1] = images[public]
	}
	return images[:min(len(images), maxImagesPerDigest)]
}
