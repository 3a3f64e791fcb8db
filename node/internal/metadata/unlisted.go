package metadata

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// Every peer may have an unlisted replica of one image, so these times are multiplied by the number of peers.
// The shard owners then get the same rate of calls in a mesh of any size.
const (
	// urgentWindowPerPeer spreads the calls of the peers that find at the same moment that their replica may be the last.
	urgentWindowPerPeer = 4 * time.Millisecond
	// calmWindowPerPeer does so for peers that start together.
	calmWindowPerPeer = 100 * time.Millisecond
	// routinePerPeer spaces the calls that only catch up with a record.
	routinePerPeer = 4 * time.Second
	minRoutine     = time.Hour
)

// memberListDelay is how long the member list of a large mesh may take to show all that a join has brought.
const memberListDelay = 500 * time.Millisecond

type (
	// enlistRequest asks a shard owner to list a replica if the sample has room. The reply is as for a lookup of the image.
	enlistRequest struct {
		// Update has one status.
		Update record.Entry `cbor:"1,keyasint"`
		Have   []uint64     `cbor:"2,keyasint,omitempty"`
	}

	// unlistedReplica says when this peer next asks for one of its replicas to be listed.
	unlistedReplica struct {
		// due is zero until the first time has been chosen.
		due     time.Time
		vital   bool
		retries int
	}
)

// WriteStatus is Write for an update that has this peer's own replica status.
// In a large mesh, a status that is not listed yet stays on this peer until a shard owner lists it.
func (s *Store) WriteStatus(update record.Entry) {
	view := s.mesh.View()
	s.mu.Lock()
	old := s.get(update.Key())
	if old.Image == nil || old.Image.Lists(s.mesh.Name()) || old.Image.Unlisted == nil && !isLarge(view) {
		s.mu.Unlock()
		s.Write(update)
		return
	}
	changed := record.Entry{Repo: old.Repo, Image: old.Image.WithUnlisted(update.Image.Replica(s.mesh.Name()))}
	s.put(changed)
	s.markUnsaved(changed.Key())
	s.reviewUnlisted(changed, view)
	if s.hasRoomForOwn(changed, view) {
		s.enlistWithin(changed.ImageID(), 0)
	}
	s.mu.Unlock()
	s.onChange(changed)
}

// hasRoomForOwn needs mu to be held.
func (s *Store) hasRoomForOwn(e record.Entry, view *mesh.View) bool {
	return e.Image.Unlisted != nil && sampleHasRoom(e.Image, *e.Image.Unlisted, s.shards[e.Repo].ownersIn(view), view)
}

// ownStatusUpdate returns the update that lists this peer's status, dated so that the record's trim spares it.
func (s *Store) ownStatusUpdate(e record.Entry) record.Entry {
	status := e.Image.Replica(s.mesh.Name())
	status.Updated = max(status.Updated, e.Image.OldestStatus())
	update := record.Entry{Repo: e.Repo, Image: &record.Image{Root: e.Image.Root, Replicas: []record.ReplicaStatus{status}}}
	return selfContained(update, e)
}

// withSampleApplied applies a merged record's trim, and lists this peer's newest status once any status of it is listed.
func (s *Store) withSampleApplied(image *record.Image, view *mesh.View) *record.Image {
	if view.Shared.Has(capability.SampledRecords) {
		image = image.Trimmed(s.mesh.Name())
	}
	if image.Lists(s.mesh.Name()) {
		return image.Listed()
	}
	return image
}

// followIfListed does what a peer owes the mesh once an update has listed it.
func (s *Store) followIfListed(change applied, view *mesh.View) {
	self := s.mesh.Name()
	e := change.merged
	// Its status may have changed while a shard owner was listing it.
	wasUnlisted := change.oldImage().Unlisted != nil && e.Image.Lists(self)
	if wasUnlisted && e.Image.Replica(self) != change.update.Image.Replica(self) {
		s.enqueue(s.recipients(e, "", view), s.ownStatusUpdate(e), promptly)
	}
	if !change.listed(self) {
		return
	}
	s.announce(e.Repo)
	if isLarge(view) {
		// Either may lack a part of the repository's records.
		home := homeOwner(self, s.owners(e.Repo, view), view)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.syncSoon(home, 0)
	}
}

// trackUnlisted keeps the set of unlisted replicas in step with an image's record. The caller holds mu.
func (s *Store) trackUnlisted(e record.Entry) {
	id := e.ImageID()
	if e.Image.Unlisted == nil || !e.Image.Unlisted.Present {
		delete(s.unlisted, id)
	} else if s.unlisted[id] == nil {
		s.unlisted[id] = &unlistedReplica{}
	}
}

// reviewUnlisted has a replica listed soon if it has become vital. The caller holds mu.
func (s *Store) reviewUnlisted(e record.Entry, view *mesh.View) {
	replica := s.unlisted[e.ImageID()]
	if replica == nil {
		return
	}
	if replica.due.IsZero() {
		replica.due = time.Now().Add(routineDelay(view))
		s.wakeEnlister.Notify()
	}
	wasVital := replica.vital
	replica.vital = isVital(e.Image, view)
	if replica.vital && !wasVital {
		s.enlistWithin(e.ImageID(), perPeer(urgentWindowPerPeer, view))
	}
}

// enlistWithin brings the next request forward to a random time in a window that starts now. The caller holds mu.
func (s *Store) enlistWithin(id record.ImageID, window time.Duration) {
	replica := s.unlisted[id]
	due := time.Now().Add(rand.N(window + 1))
	if replica != nil && (replica.due.IsZero() || due.Before(replica.due)) {
		replica.due = due
		s.wakeEnlister.Notify()
	}
}

func perPeer(d time.Duration, view *mesh.View) time.Duration {
	return d * time.Duration(len(view.Live))
}

func routineDelay(view *mesh.View) time.Duration {
	mean := max(minRoutine, perPeer(routinePerPeer, view))
	return mean/2 + rand.N(mean)
}

// enlistLoop keeps every surviving replica within reach of the mesh: those on this peer, and those of the shards that it owns.
func (s *Store) enlistLoop() {
	// Until this peer has met the others, every listed peer looks dead.
	select {
	case <-s.mesh.Introduced():
	case <-s.ctx.Done():
		return
	}
	if !loop.Sleep(s.ctx, memberListDelay) {
		return
	}
	s.catchUpAfterStart()
	var reviewed *mesh.View
	for s.ctx.Err() == nil {
		view := s.mesh.View()
		if reviewed == nil || view.PlacementEpoch != reviewed.PlacementEpoch {
			s.reviewAllUnlisted(view)
			s.Write(s.seekUpdates(view)...)
		}
		reviewed = view
		id, wait := s.nextUnlisted(view)
		if wait <= 0 {
			s.enlist(id, view)
			continue
		}
		select {
		case <-time.After(wait):
		case <-s.wakeEnlister:
		case <-view.Outdated:
		case <-s.ctx.Done():
		}
	}
}

// catchUpAfterStart asks early about every unlisted replica, whose image may have been evicted while this peer was down.
// A brief stop is left to the routine requests, or an upgrade would have every peer call the shard owners.
func (s *Store) catchUpAfterStart() {
	window := perPeer(calmWindowPerPeer, s.mesh.View())
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, replica := range s.unlisted {
		replica.vital = false // it was judged without the member list
		if !s.db.stoppedBriefly {
			s.enlistWithin(id, window)
		}
	}
}

func (s *Store) reviewAllUnlisted(view *mesh.View) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id := range s.unlisted {
		s.reviewUnlisted(s.get(id.Key()), view)
	}
}

// nextUnlisted returns the replica that is due first. If that is now, it is put off until the next routine request.
func (s *Store) nextUnlisted(view *mesh.View) (next record.ImageID, wait time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	wait = minRoutine
	for id, replica := range s.unlisted {
		if until := replica.due.Sub(now); until < wait {
			next = id
			wait = until
		}
	}
	if wait <= 0 {
		s.unlisted[next].due = now.Add(routineDelay(view))
	}
	return next, wait
}

// enlist has a replica listed if the sample has room, and catches up with the image's record.
func (s *Store) enlist(id record.ImageID, view *mesh.View) {
	e := s.Get(id.Key())
	if e.Image == nil || e.Image.Unlisted == nil {
		return
	}
	query := Query{Repo: id.Repo, Keys: []record.Key{id.Key()}}
	owners, delegates := s.delegatesFor(id.Repo, view)
	reached := true
	switch {
	case !isLarge(view):
		s.Write(s.ownStatusUpdate(e))
	case delegates:
		request := enlistRequest{Update: s.ownStatusUpdate(e), Have: hashesOf(s.matching(query), record.SchemaSamples)}
		var entries []record.Entry
		entries, reached = callHedged(s.ctx, s, owners, s.calls.enlist, bulkTimeout, request)
		s.Receive(entries...)
	default:
		// This peer decides: it is a shard owner itself, or the owners may be of a release that cannot.
		if !s.OwnsShard(id.Repo) {
			s.Refresh(s.ctx, query)
		}
		s.admit(s.ownStatusUpdate(e), view)
	}
	s.retryIfUnsettled(id, reached)
}

// retryIfUnsettled asks again soon if no owner answered, or if this peer still sees room for its replica.
func (s *Store) retryIfUnsettled(id record.ImageID, reached bool) {
	view := s.mesh.View()
	s.mu.Lock()
	defer s.mu.Unlock()
	replica := s.unlisted[id]
	switch {
	case replica == nil:
	case reached && !s.hasRoomForOwn(s.get(id.Key()), view):
		replica.retries = 0
		// The owner has just answered, so a request that was planned meanwhile would learn nothing.
		replica.due = time.Now().Add(routineDelay(view))
	default:
		delay := loop.Backoff{Initial: time.Second + perPeer(urgentWindowPerPeer, view), Max: minRoutine}.Delay(replica.retries)
		replica.retries++
		s.enlistWithin(id, delay)
	}
}

func (s *Store) handleEnlist(_ context.Context, from mesh.Member, request enlistRequest) ([]record.Entry, error) {
	update := request.Update
	if update.Validate() != nil || update.Image == nil || len(update.Image.Replicas) != 1 {
		return nil, errors.New("not an image record with one replica status")
	}
	s.admit(update, s.mesh.View())
	found := s.matching(Query{Repo: update.Repo, Keys: []record.Key{update.Key()}})
	return missingFrom(request.Have, found, schemaWith(from)), nil
}

// admit writes an update that has one status, if the sample has room for it.
func (s *Store) admit(update record.Entry, view *mesh.View) {
	status := update.Image.Replicas[0]
	owners := s.owners(update.Repo, view)
	s.admitting.Lock()
	defer s.admitting.Unlock()
	// The use and the tombstone of both sides count, and only the statuses that are listed here.
	image := &record.Image{Root: update.Image.Root, LastUsed: update.Image.LastUsed, EvictedAt: update.Image.EvictedAt}
	image = image.Merge(s.Get(update.Key()).Image)
	if sampleHasRoom(image, status, owners, view) {
		s.Write(update)
	}
}

// seekUpdates returns the updates that call for the unlisted replicas of images whose last listed holder has died.
// Their peers may not know that they are needed, since the other peers that they saw listed may have evicted the image since.
func (s *Store) seekUpdates(view *mesh.View) []record.Entry {
	if !usesHomeOwners(view) {
		return nil
	}
	var updates []record.Entry
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, shard := range s.shards {
		if slices.Index(shard.ownersIn(view), s.mesh.Name()) != 0 {
			continue
		}
		for _, hashed := range shard.entries {
			if image := hashed.entry.Image; image != nil && shouldSeek(image, view) {
				update := &record.Image{Root: image.Root, SoughtAt: image.SoughtAt.Next(time.Now())}
				updates = append(updates, record.Entry{Repo: shard.repo, Image: update})
			}
		}
	}
	return updates
}

func shouldSeek(image *record.Image, view *mesh.View) bool {
	if len(image.Replicas) < samplePerOwner || image.Tombstoned() {
		return false
	}
	diedSinceSought := false
	for _, status := range image.Replicas {
		member := view.Member(status.Peer)
		if !status.CoversAny() || member.Name == "" {
			continue
		}
		if member.Live() {
			return false
		}
		diedSinceSought = diedSinceSought || record.TimestampOf(member.Since) > image.SoughtAt
	}
	return diedSinceSought
}
