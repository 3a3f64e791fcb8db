package metadata

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// syncInterval is how often a peer syncs with the next of its neighbours.
	syncInterval = 2 * time.Second
	// A sync with any other partner costs a handshake, and only finds what no failed push has shown.
	// A peer has one at most every distantInterval, and with the same partner at most every distantCycle.
	distantInterval = 10 * time.Second
	distantCycle    = 5 * time.Minute
	// catchUpInterval spaces the syncs with partners that are known to be behind.
	catchUpInterval = 50 * time.Millisecond
)

// rotation takes turns among some peers, in a new order each time round.
type rotation struct {
	interval, minCycle time.Duration
	waiting            []string
	due, nextCycle     time.Time
}

// take returns the peer whose turn has come, or "".
func (r *rotation) take(now time.Time, peers []string) string {
	if now.Before(r.due) {
		return ""
	}
	r.due = now.Add(r.interval)
	r.waiting = slices.DeleteFunc(r.waiting, func(peer string) bool { return !slices.Contains(peers, peer) })
	if len(r.waiting) == 0 && !now.Before(r.nextCycle) {
		r.waiting = shuffled(slices.Clone(peers))
		r.nextCycle = now.Add(r.minCycle)
	}
	if len(r.waiting) == 0 {
		return ""
	}
	next := r.waiting[0]
	r.waiting = r.waiting[1:]
	return next
}

// partners are the peers that this one syncs with.
type partners struct {
	// neighbours have standing connections. In a small mesh they are all peers.
	neighbours []string
	// pinOwners are the other shard owners of the pins, if this peer is one. Syncing keeps their connections open for a change that is too large for a datagram.
	pinOwners []string
	// distant are the others that share a shard with this peer.
	distant []string
	// boots tells a partner that has restarted from one that has not.
	boots map[string]int64
}

func (s *Store) syncLoop() {
	var current partners
	var epoch uint64
	now := time.Now()
	near := rotation{interval: syncInterval, due: now.Add(syncInterval)}
	pins := near
	far := rotation{interval: distantInterval, minCycle: distantCycle, due: now.Add(rand.N(distantCycle))}
	for {
		view := s.mesh.View()
		now = time.Now()
		if view.Epoch != epoch || !now.Before(far.due) {
			epoch = view.Epoch
			current = s.updatePartners(current, view)
		}
		due := []string{s.takeBehind(now, view), near.take(now, current.neighbours), pins.take(now, current.pinOwners), far.take(now, current.distant)}
		for _, peer := range due {
			s.syncWith(view.Member(peer))
		}
		if !loop.Sleep(s.ctx, catchUpInterval) {
			return
		}
		if s.anyBehind(time.Now(), view) {
			continue
		}
		select {
		case <-s.ctx.Done():
			return
		case <-view.Outdated:
		case <-s.wakeSyncer:
		case <-time.After(time.Until(near.due)):
		}
	}
}

// updatePartners works out the partners. It hurries only those that the change of membership concerns:
// a partner that is new or has restarted, and one that has become an owner of a shard that this peer follows.
func (s *Store) updatePartners(old partners, view *mesh.View) partners {
	current := partners{neighbours: s.mesh.Neighbours(), boots: map[string]int64{}}
	if s.OwnsShard(pinShard) {
		current.pinOwners = without(without(s.PinOwners(), s.mesh.Name()), current.neighbours...)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	sharing := map[string]bool{}
	for _, shard := range s.shards {
		before := shard.partners
		shard.partners = s.shardPartners(shard, view)
		for _, peer := range shard.partners {
			sharing[peer] = true
			if !slices.Contains(before, peer) {
				s.syncSoon(peer, 0)
			}
		}
	}
	current.distant = without(slices.Collect(maps.Keys(sharing)), current.neighbours...)
	for _, peer := range slices.Concat(current.neighbours, current.distant) {
		current.boots[peer] = view.Member(peer).Boot
		if boot, known := old.boots[peer]; !known || boot != current.boots[peer] {
			s.syncSoon(peer, 0)
		}
	}
	return current
}

// shardPartners returns the owners with which this peer keeps a shard in sync. The caller holds mu.
func (s *Store) shardPartners(shard *shard, view *mesh.View) []string {
	self := s.mesh.Name()
	owners := shard.ownersIn(view)
	if !shard.followedBy(self, view) {
		return nil
	}
	// A peer that has yet to meet the mesh takes itself for an owner of every shard.
	shard.owed = shard.owed || isLarge(view) || !shard.hasUnlisted()
	switch {
	case slices.Contains(owners, self):
		return without(owners, self)
	case shard.repo == pinShard:
		return nil // the neighbours have it
	case isLarge(view):
		return without([]string{homeOwner(self, owners, view)}, "")
	default:
		return owners
	}
}

// syncSoon notes that a peer may lack some of this one's records, or have some that it lacks. The caller holds mu.
func (s *Store) syncSoon(peer string, delay time.Duration) {
	due := time.Now().Add(delay)
	if earlier, found := s.behind[peer]; peer != s.mesh.Name() && (!found || due.Before(earlier)) {
		s.behind[peer] = due
		s.wakeSyncer.Notify()
	}
}

// takeBehind returns a peer that is behind and can be synced with now, or "".
func (s *Store) takeBehind(now time.Time, view *mesh.View) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	peer := s.firstBehind(now, view)
	delete(s.behind, peer)
	return peer
}

func (s *Store) anyBehind(now time.Time, view *mesh.View) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.firstBehind(now, view) != ""
}

// firstBehind also forgets the peers that are gone, which count as new partners if they return. The caller holds mu.
func (s *Store) firstBehind(now time.Time, view *mesh.View) string {
	for peer, due := range s.behind {
		if member := view.Member(peer); !member.Live() {
			delete(s.behind, peer)
		} else if member.Responsive() && !now.Before(due) {
			return peer
		}
	}
	return ""
}
