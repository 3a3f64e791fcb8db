package replication

import (
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// maxChangedMembers is how many changes of membership cost as much to test against an image as its review does.
const maxChangedMembers = 256

// changedMembers returns, as they are now, the members whose change between two views can move replicas.
func changedMembers(older, view *mesh.View) (members []mesh.Member) {
	if view.PlacementEpoch == older.PlacementEpoch {
		return nil
	}
	for before, after := range view.ChangesSince(older) {
		if before.PlacesLike(after) {
			continue
		}
		if after.Name == "" {
			after.Name = before.Name
		}
		members = append(members, after)
	}
	return members
}

// addTouched adds to ids the images that these members, or a change of the pins, can make a difference to.
func (r *Replicator) addTouched(ids map[record.ImageID]struct{}, members []mesh.Member, pinsChanged bool) {
	if len(members) == 0 && !pinsChanged {
		return
	}
	owned := ownedShards{records: r.cfg.Records, known: map[string]bool{}}
	for _, e := range r.cfg.Records.All(record.KindImage) {
		if r.touched(e, owned.has(e.Repo), members) || pinsChanged && r.demandChanged(e) {
			ids[e.ImageID()] = struct{}{}
		}
	}
}

func (r *Replicator) touched(e record.Entry, ownsShard bool, members []mesh.Member) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	tracked := r.images[e.ImageID()]
	if tracked == nil {
		return ownsShard
	}
	return tracked.ownsShard != ownsShard || slices.ContainsFunc(members, func(m mesh.Member) bool {
		return e.Image.Replica(m.Name).Present || tracked.planner.Touches(replica.PeerOf(&m), m.Live())
	})
}

func (r *Replicator) demandChanged(e record.Entry) bool {
	now := r.cfg.Records.Demand(e.Repo, e.Image)
	r.mu.Lock()
	defer r.mu.Unlock()
	tracked := r.images[e.ImageID()]
	if tracked == nil {
		return false
	}
	before := tracked.demand
	return now.Pinned() != before.Pinned() || now.Replicas != before.Replicas || now.Default != before.Default
}

// ownedShards asks once for each repository in a pass whether this peer is one of its shard owners.
type ownedShards struct {
	records Records
	known   map[string]bool
}

func (o ownedShards) has(repo string) bool {
	owns, found := o.known[repo]
	if !found {
		owns = o.records.OwnsShard(repo)
		o.known[repo] = owns
	}
	return owns
}
