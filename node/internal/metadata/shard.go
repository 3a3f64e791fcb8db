package metadata

import (
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

// OwnerCount is the number of shard owners. All peers must use the same.
const OwnerCount = 5

type entryID struct {
	kind record.Kind
	id   string
}

type hashedEntry struct {
	entry  record.Entry
	hashes record.Hashes
	bucket uint8
}

// shard is the records of one repository, or all pin sets. The Store's mutex guards it.
type shard struct {
	repo     string
	entries  map[entryID]*hashedEntry
	images   int // how many of the entries are images
	modified time.Time
	turnover *turnover
	// owed is set if the shard owners may lack some of these entries, since this peer has followed the shard or failed to reach them.
	owed bool
	// partners are the owners that this peer syncs the shard with.
	partners []string

	// The rest is derived when needed, and nil when outdated.
	owners       []string
	ownersEpoch  uint64
	replicaPeers []string
	demands      map[digest.Digest]record.Demand
}

func ownersOf(repo string, view *mesh.View) []string {
	return rank.First(repo, view.Live, OwnerCount)
}

// ownersIn returns the owners in a view, or in a newer one.
func (sh *shard) ownersIn(view *mesh.View) []string {
	if sh.owners != nil && sh.ownersEpoch >= view.PlacementEpoch {
		return sh.owners
	}
	last := sh.turnover
	last.advanceTo(view)
	departed := func(peer string) bool { return slices.Contains(last.departed, peer) }
	if sh.owners != nil && sh.ownersEpoch == last.fromEpoch && !slices.ContainsFunc(sh.owners, departed) {
		sh.owners = rank.First(sh.repo, slices.Concat(sh.owners, last.arrived), OwnerCount)
	} else {
		sh.owners = ownersOf(sh.repo, last.view)
	}
	sh.ownersEpoch = last.view.PlacementEpoch
	return sh.owners
}

// turnover is the last change of the live peers. All shards share one, so that such a change does not have each rank all peers again.
type turnover struct {
	fromEpoch         uint64
	view              *mesh.View
	arrived, departed []string
}

func (t *turnover) advanceTo(view *mesh.View) {
	if t.view == nil {
		t.view = view
	}
	if view.PlacementEpoch <= t.view.PlacementEpoch {
		return
	}
	next := turnover{fromEpoch: t.view.PlacementEpoch, view: view}
	for before, after := range view.ChangesSince(t.view) {
		switch {
		case after.Live() && !before.Live():
			next.arrived = append(next.arrived, after.Name)
		case before.Live() && !after.Live():
			next.departed = append(next.departed, before.Name)
		}
	}
	*t = next
}

// peersWithReplicas returns the listed peers that have any of the repository's images, sorted.
func (sh *shard) peersWithReplicas() []string {
	if sh.replicaPeers != nil {
		return sh.replicaPeers
	}
	sh.replicaPeers = []string{}
	for _, hashed := range sh.entries {
		sh.replicaPeers = append(sh.replicaPeers, listedPeers(hashed.entry.Image)...)
	}
	slices.Sort(sh.replicaPeers)
	sh.replicaPeers = append([]string{}, slices.Compact(sh.replicaPeers)...) // without the spare capacity
	return sh.replicaPeers
}

// followedBy reports whether a peer should have the shard's records.
func (sh *shard) followedBy(peer string, view *mesh.View) bool {
	if sh.repo == pinShard || slices.Contains(sh.ownersIn(view), peer) {
		return true
	}
	_, hasReplica := slices.BinarySearch(sh.peersWithReplicas(), peer)
	return hasReplica
}

// hasUnlisted reports whether this peer has an unlisted replica of one of the repository's images.
func (sh *shard) hasUnlisted() bool {
	for _, hashed := range sh.entries {
		if image := hashed.entry.Image; image != nil && image.Unlisted != nil && image.Unlisted.Present {
			return true
		}
	}
	return false
}

// owners is ownersOf, from the shard's cache if there is one. The result must not be modified.
func (s *Store) owners(repo string, view *mesh.View) []string {
	s.mu.Lock()
	if shard := s.shards[repo]; shard != nil {
		defer s.mu.Unlock()
		return shard.ownersIn(view)
	}
	s.mu.Unlock()
	return ownersOf(repo, view)
}

func (s *Store) markOwed(repo string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if shard := s.shards[repo]; shard != nil {
		shard.owed = true
	}
}

// OwnsShard reports whether this peer is one of the repository's shard owners.
func (s *Store) OwnsShard(repo string) bool {
	return rank.Among(repo, s.mesh.Name(), s.mesh.View().Live, OwnerCount)
}

// PinOwners returns the shard owners of the pin sets, in the same order on every peer.
func (s *Store) PinOwners() []string { return ownersOf(pinShard, s.mesh.View()) }
