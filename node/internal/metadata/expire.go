package metadata

import (
	"context"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// orphanLifetime is how long a record outlives the last replica that it describes.
	orphanLifetime = time.Hour
	// emptyPinSetLifetime is how long an emptied pin set is kept as a tombstone. A peer that was down
	// for longer brings the owner's earlier pins back, which costs space until the owner clears them again.
	emptyPinSetLifetime = 24 * time.Hour
	// unfollowedLifetime is how long a peer keeps a shard that it only looked up, or no longer owns.
	unfollowedLifetime = 30 * time.Second
	maxHandOffs        = 256
)

// CollectGarbage removes the records that nobody needs. Every peer applies the same
// rules to the same timestamps, so a removed record does not keep coming back from others.
func (s *Store) CollectGarbage(ctx context.Context, expiry time.Duration) {
	now := time.Now()
	for repo, entries := range s.removeObsolete(now, expiry) {
		if s.handOff(ctx, repo, entries) {
			s.releaseUnlessModified(repo, now)
		}
	}
}

// removeObsolete also returns the entries of the shards that this peer does not follow, and must hand off.
func (s *Store) removeObsolete(now time.Time, expiry time.Duration) (unfollowed map[string][]record.Entry) {
	unfollowed = map[string][]record.Entry{}
	view := s.mesh.View()
	s.mu.Lock()
	defer s.mu.Unlock()
	for repo, shard := range s.shards {
		hasImages := false
		for id := range shard.entries {
			hasImages = hasImages || id.kind == record.KindImage
		}
		for _, hashed := range shard.entries {
			if s.isObsolete(hashed.entry, hasImages, now, expiry) {
				s.keepPinVersion(hashed.entry.Pins)
				s.remove(hashed.entry.Key())
			}
		}
		switch {
		case shard.followedBy(s.mesh.Name(), view):
			shard.owed = true
		case now.Sub(shard.modified) <= unfollowedLifetime:
		case !shard.owed && (usesHomeOwners(view) || shard.hasUnlisted()):
			// Every peer may have looked this shard up, or been flooded with a part of it.
			s.release(shard)
		case len(unfollowed) < maxHandOffs:
			for _, hashed := range shard.entries {
				unfollowed[repo] = append(unfollowed[repo], hashed.entry)
			}
		}
	}
	return unfollowed
}

func (s *Store) isObsolete(e record.Entry, hasImages bool, now time.Time, expiry time.Duration) bool {
	older := func(at record.Timestamp, than time.Duration) bool { return now.Sub(at.Time()) > than }
	switch {
	case e.Image != nil:
		image := e.Image
		if image.Replica(s.mesh.Name()).Present || s.demand(e.Repo, image).Pinned() {
			return false
		}
		// A tombstone lasts until any replica that returns would have expired anyway.
		if older(max(image.LastUsed, image.EvictedAt), expiry+orphanLifetime) {
			return true
		}
		recent := func(r record.ReplicaStatus) bool { return r.Present || !older(r.Updated, orphanLifetime) }
		return !slices.ContainsFunc(image.Replicas, recent) && !image.Tombstoned() && older(image.LastUsed, orphanLifetime)
	case e.Tag != nil:
		return !slices.ContainsFunc(e.Tag.History, func(m record.Move) bool {
			return !older(record.Timestamp(m.Time), orphanLifetime) || s.image(e.Repo, m.Digest) != nil
		})
	case e.Grants != nil:
		return !hasImages && !slices.ContainsFunc(e.Grants.All, func(g record.Grant) bool { return !older(g.Updated, expiry) })
	case e.List != nil:
		return older(e.List.Updated, expiry)
	default:
		return s.isExpiredPinSet(e, now)
	}
}

// isExpiredPinSet is false while any peer would keep such a set, since that peer would send it at every sync.
func (s *Store) isExpiredPinSet(e record.Entry, now time.Time) bool {
	set := e.Pins
	if set == nil || len(set.Pins) > 0 || set.Owner == collectedPinsOwner {
		return false
	}
	return now.Sub(set.Time.Time()) > emptyPinSetLifetime && s.mesh.View().Shared.Has(capability.PinSetExpiry)
}

// keepPinVersion remembers the version of a pin set that is being removed. set may be nil.
func (s *Store) keepPinVersion(set *record.PinSet) {
	if set != nil && set.Version > s.collectedPinsVersion() {
		collected := record.Entry{Pins: &record.PinSet{Owner: collectedPinsOwner, Version: set.Version}}
		s.put(collected)
		s.markUnsaved(collected.Key())
	}
}

// handOff sends entries to the repository's shard owners, and reports whether all of those now have them.
func (s *Store) handOff(ctx context.Context, repo string, entries []record.Entry) bool {
	view := s.mesh.View()
	owners := ownersOf(repo, view)
	if len(responsive(view, owners)) < len(owners) {
		return false
	}
	for len(entries) > 0 {
		var out batch
		for len(entries) > 0 && out.add(entries[0]) {
			entries = entries[1:]
		}
		reached := s.callEach(owners, func(peer string) error {
			_, err := mesh.Call(ctx, s.mesh, peer, s.calls.push, out.entries)
			return err
		})
		if len(reached) < len(owners) {
			return false
		}
	}
	return true
}

func (s *Store) releaseUnlessModified(repo string, since time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if shard := s.shards[repo]; shard != nil && shard.modified.Before(since) {
		s.release(shard)
	}
}

// release removes a shard that its owners have, unless an unlisted replica needs it. The caller holds mu.
func (s *Store) release(shard *shard) {
	shard.owed = false
	if shard.hasUnlisted() {
		return
	}
	for _, hashed := range shard.entries {
		s.remove(hashed.entry.Key())
	}
}
