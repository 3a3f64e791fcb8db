package metadata

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// maxRecipients bounds the followers that one change is pushed to. The others get it when they sync.
	maxRecipients = 12
	// floodWidth covers all neighbours in a large mesh. In a small one, every peer is a neighbour.
	floodWidth = 8
	// floodWindow is how long a change is passed from neighbour to neighbour. An older one is only a peer catching up.
	floodWindow = 2 * time.Minute
	// maxUseStep is how far LastUsed may lag in a large mesh, where not every pull can change a record.
	maxUseStep = 10 * time.Minute
	// usesPerExpiry shortens that for a short expiry, so that an image in use never expires.
	usesPerExpiry = 32
)

// Write merges updates, and pushes those that changed an entry to its followers in the background.
func (s *Store) Write(updates ...record.Entry) {
	s.spread(s.merge(s.withCoarseUse(updates)))
}

// Publish is Write for updates that the next request on any peer must see: it waits until
// the shard owners have them. All updates must belong to one repository.
func (s *Store) Publish(ctx context.Context, updates ...record.Entry) {
	changes := s.merge(s.withCoarseUse(updates))
	if len(changes) == 0 {
		return
	}
	view := s.mesh.View()
	repo := changes[0].merged.Repo
	owners, delegates := s.delegatesFor(repo, view)
	if !delegates {
		s.publishToOwners(ctx, changes)
		return
	}
	if _, reached := callHedged(ctx, s, owners, s.calls.relay, s.peerTimeout, messagesOf(changes, view)); !reached {
		s.markOwed(repo)
		s.spread(changes)
	}
}

func (s *Store) publishToOwners(ctx context.Context, changes []applied) {
	view := s.mesh.View()
	messages := messagesOf(changes, view)
	reached := s.callEach(responsive(view, s.owners(changes[0].merged.Repo, view)), func(peer string) error {
		_, err := mesh.Call(ctx, s.mesh, peer, s.calls.publish, messages)
		return err
	})
	for _, change := range changes {
		s.push(change, without(s.recipients(change.merged, "", view), reached...), view)
		s.flood(change, reached, view)
	}
}

// withCoarseUse leaves out of the updates a use that follows closely on the recorded one, and
// rounds any other to the second, so that peers that pull at the same moment record the same use.
func (s *Store) withCoarseUse(updates []record.Entry) []record.Entry {
	if !isLarge(s.mesh.View()) {
		return updates
	}
	updates = slices.Clone(updates)
	for i, update := range updates {
		if update.Image == nil {
			continue
		}
		old := cmp.Or(s.Get(update.Key()).Image, &record.Image{})
		coarse := *update.Image
		coarse.LastUsed = record.TimestampOf(coarse.LastUsed.Time().Truncate(time.Second))
		if coarse.LastUsed.Time().Sub(old.LastUsed.Time()) < s.useStep {
			coarse.LastUsed = old.LastUsed
		}
		// A use that cancels a tombstone must stay later than it.
		if !old.Tombstoned() && coarse.LastUsed >= coarse.EvictedAt {
			updates[i].Image = &coarse
		}
	}
	return updates
}

// Receive merges entries that came from another peer. They are no news to the mesh, but may be to the peers that rely on this one.
func (s *Store) Receive(entries ...record.Entry) {
	view := s.mesh.View()
	for _, change := range s.merge(entries) {
		if usesHomeOwners(view) {
			s.push(change, s.dependants(change.merged, view), view)
		}
	}
}

func (s *Store) handlePush(_ context.Context, from mesh.Member, entries []record.Entry) (struct{}, error) {
	view := s.mesh.View()
	for _, change := range s.merge(entries) {
		if change.merged.Pins == nil && usesHomeOwners(view) && slices.Contains(s.owners(change.merged.Repo, view), s.mesh.Name()) {
			s.push(change, s.recipients(change.merged, from.Name, view), view)
		}
		s.flood(change, []string{from.Name}, view)
	}
	// A peer whose status has been trimmed gets no more pushes, and would go on sending it.
	for _, e := range entries {
		if e.Image == nil || !e.Image.Lists(from.Name) {
			continue
		}
		if stored := s.Get(e.Key()); stored.Image != nil && stored.Image.Trim != nil && !stored.Image.Lists(from.Name) {
			s.enqueue([]string{from.Name}, stored, promptly)
		}
	}
	return struct{}{}, nil
}

// Resend tells an image's followers of this peer's replica, which the mesh wants. It lists the replica, even if the sample is full.
func (s *Store) Resend(key record.Key) {
	e := s.Get(key)
	if e.Image == nil {
		return
	}
	view := s.mesh.View()
	switch {
	case e.Image.Unlisted != nil && e.Image.Unlisted.Present:
		s.Write(s.ownStatusUpdate(e))
	case isLarge(view) && e.Image.Lists(s.mesh.Name()):
		s.enqueue(s.recipients(e, "", view), s.ownStatusUpdate(e), promptly)
	default:
		s.enqueue(s.recipients(e, "", view), e, promptly)
	}
}

// spread pushes changes that were made on this peer.
func (s *Store) spread(changes []applied) {
	view := s.mesh.View()
	for _, change := range changes {
		s.push(change, s.recipients(change.merged, "", view), view)
		s.flood(change, nil, view)
	}
}

func (s *Store) push(change applied, peers []string, view *mesh.View) {
	urgency := promptly
	// What an unlisted replica learns, the listed ones usually report first.
	if image := change.merged.Image; image != nil && image.Unlisted != nil && !s.OwnsShard(change.merged.Repo) {
		urgency = atLeisure
	}
	s.enqueue(peers, change.message(view), urgency)
}

// flood passes on to the neighbours what every peer needs: pins, and what concerns the unlisted
// replicas, whose peers nobody knows. Each peer does so once, when the change is news to it.
func (s *Store) flood(change applied, except []string, view *mesh.View) {
	var message record.Entry
	switch e := change.merged; {
	case e.Pins != nil && len(view.Live) > maxRecipients && isRecent(e.Pins.Time):
		message = e
	case e.Image != nil && usesHomeOwners(view) && (change.evicted() || change.sought()):
		message = selfContained(record.Entry{Repo: e.Repo, Image: &record.Image{Root: e.Image.Root, SoughtAt: e.Image.SoughtAt}}, e)
	default:
		return
	}
	neighbours := shuffled(without(s.mesh.Neighbours(), except...))
	s.enqueue(neighbours[:min(len(neighbours), floodWidth)], message, promptly)
}

func isRecent(at record.Timestamp) bool { return time.Since(at.Time()).Abs() < floodWindow }

// recipients returns the peers that this one tells of a change to an entry. from made the change, and is empty for this peer.
func (s *Store) recipients(e record.Entry, from string, view *mesh.View) []string {
	owners := s.owners(e.Repo, view)
	switch {
	case e.Pins != nil && !isLarge(view):
		return view.Live
	case e.Pins != nil:
		return nil // they are flooded
	case !usesHomeOwners(view):
		notOwner := func(peer string) bool { return !slices.Contains(owners, peer) }
		return slices.Concat(owners, s.followersOf(e, maxRecipients-len(owners), notOwner, view))
	case !slices.Contains(owners, s.mesh.Name()):
		ordered := ownersFor(s.mesh.Name(), owners, view)
		return ordered[:min(1, len(ordered))]
	case slices.Contains(owners, from):
		return s.dependants(e, view)
	default:
		return without(slices.Concat(owners, s.dependants(e, view)), from)
	}
}

// dependants returns followers of an entry whose home owner this peer is.
func (s *Store) dependants(e record.Entry, view *mesh.View) []string {
	owners := s.owners(e.Repo, view)
	if e.Pins != nil || !slices.Contains(owners, s.mesh.Name()) {
		return nil
	}
	depends := func(peer string) bool {
		return !slices.Contains(owners, peer) && homeOwner(peer, owners, view) == s.mesh.Name()
	}
	return s.followersOf(e, maxRecipients, depends, view)
}

// followersOf returns at most limit of the suitable live peers that have an entry's image or, for another entry, any
// image of its repository. For a tag, those that have its last two images come first, since a pin may follow the tag.
func (s *Store) followersOf(e record.Entry, limit int, suitable func(peer string) bool, view *mesh.View) []string {
	var first, others []string
	s.mu.Lock()
	if e.Image != nil {
		first = listedPeers(e.Image)
	} else if shard := s.shards[e.Repo]; shard != nil {
		others = slices.Clone(shard.peersWithReplicas())
	}
	if e.Tag != nil {
		for _, move := range e.Tag.History[:min(2, len(e.Tag.History))] {
			first = append(first, listedPeers(s.image(e.Repo, move.Digest))...)
		}
	}
	s.mu.Unlock()
	var chosen []string
	for _, peer := range slices.Concat(shuffled(first), shuffled(others)) {
		if len(chosen) < limit && view.Member(peer).Live() && !slices.Contains(chosen, peer) && suitable(peer) {
			chosen = append(chosen, peer)
		}
	}
	return chosen
}

// shuffled shuffles in place.
func shuffled(peers []string) []string {
	rand.Shuffle(len(peers), func(i, j int) { peers[i], peers[j] = peers[j], peers[i] })
	return peers
}

func without(peers []string, unwanted ...string) []string {
	return slices.DeleteFunc(slices.Clone(peers), func(peer string) bool { return slices.Contains(unwanted, peer) })
}
