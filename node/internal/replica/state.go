package replica

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// State is the state of one image's replicas, as far as this peer knows.
type State struct {
	ID     record.ImageID
	Image  *record.Image
	Demand record.Demand
	// Unwanted is set for an image that has expired or been evicted, and has no pin.
	Unwanted bool
	Contents Contents
	// Footprint is the disk space that one replica takes.
	Footprint int64

	// The replicas that are counted are the most complete ones that any live peer has. AllPlatforms
	// is whether they cover every kept platform, and Complete whether they have the extras too.
	AllPlatforms, Complete bool
	// Own is this peer's replica. OwnCounts is whether it is one of those counted, and OwnWanted whether the plan keeps it.
	Own                  record.ReplicaStatus
	OwnCounts, OwnWanted bool

	// SettlesAt is when replicas may start to move only to improve the balance.
	SettlesAt time.Time
	Situation placement.Situation
	Plan      placement.Plan
}

// Assess applies the placement rules to an image.
func (a *Assessor) Assess(repo string, image *record.Image) State {
	view := a.members.View()
	s := State{
		ID:       record.ImageID{Repo: repo, Digest: image.Root.Digest},
		Image:    image,
		Demand:   a.pins.Demand(repo, image),
		Contents: a.Contents(image),
		Own:      image.Replica(a.members.Name()),
	}
	s.Unwanted = a.expiredOrEvicted(image) && !s.Demand.Pinned()
	for _, item := range s.Contents.Items() {
		s.Footprint += store.Footprint(item.Size)
	}

	marks := bestCoverage(image, view, s.Contents.Platforms)
	s.AllPlatforms = len(marks) == len(s.Contents.Platforms)
	if withExtras := withExtrasMark(marks, s.Contents.Extras); anyLiveCovers(image, view, withExtras) {
		marks = withExtras
	}
	s.Complete = len(marks) == len(s.Contents.Marks())

	s.SettlesAt = placement.SettlesAt(a.lastChange(image, view), a.policy.RepairDelay)
	s.Situation = placement.Situation{
		Repo: repo, Size: s.Footprint, Wanted: s.Demand.Wanted(a.policy.Replicas),
		RepairDelay: a.policy.RepairDelay, Settled: time.Now().After(s.SettlesAt),
	}
	s.Situation.Live, s.Situation.Vanished = a.candidates(image, view, marks)
	s.Plan = placement.Repair(s.Situation)
	s.OwnCounts = s.Own.Covers(marks...)
	s.OwnWanted = slices.Contains(s.Plan.Keep, a.members.Name())
	return s
}

// bestCoverage returns the kept platforms that the most complete live replica covers. While
// upstream cannot supply one platform, the replicas of the others are still worth repairing.
func bestCoverage(image *record.Image, view *mesh.View, kept []string) []string {
	var best []string
	for _, status := range image.Replicas {
		if !status.CoversAny() || !view.Member(status.Peer).Live() {
			continue
		}
		if status.Covers(kept...) {
			return kept
		}
		covered := slices.DeleteFunc(slices.Clone(kept), func(platform string) bool { return !status.Covers(platform) })
		if len(covered) > len(best) {
			best = covered
		}
	}
	return best
}

// lastChange returns when the membership or a member's replica of the image last changed.
func (a *Assessor) lastChange(image *record.Image, view *mesh.View) time.Time {
	_, last := a.platformsAndLastChange(view)
	now := time.Now()
	for _, status := range image.Replicas {
		// A time in the future comes from a wrong clock.
		if updated := status.Updated.Time(); updated.After(last) && updated.Before(now) && view.Member(status.Peer).Name != "" {
			last = updated
		}
	}
	return last
}

// candidates returns the live peers, and the holders that are not live. A holder is a peer whose replica has these marks.
func (a *Assessor) candidates(image *record.Image, view *mesh.View, marks []string) ([]placement.Candidate, []placement.Vanished) {
	live := make([]placement.Candidate, 0, len(view.Live))
	var vanished []placement.Vanished
	for _, member := range view.Members {
		peer := placement.Peer{
			Name: member.Name, Zone: member.Zone, Capacity: member.Capacity, Room: member.Room,
			Draining: member.Draining, Durable: member.Durable,
		}
		holding := holdingOf(image.Replica(member.Name), marks)
		if member.Live() {
			live = append(live, placement.Candidate{Peer: peer, Holding: holding})
		} else if holding != placement.Lacks {
			vanished = append(vanished, placement.Vanished{Peer: peer, For: time.Since(member.Since)})
		}
	}
	// A holder that this peer has not met since it started may be starting too.
	for _, status := range image.Replicas {
		if view.Member(status.Peer).Name == "" && status.Covers(marks...) {
			vanished = append(vanished, placement.Vanished{Peer: placement.Peer{Name: status.Peer}, For: time.Since(a.started)})
		}
	}
	return live, vanished
}

func holdingOf(status record.ReplicaStatus, marks []string) placement.Holding {
	switch {
	case !status.Covers(marks...):
		return placement.Lacks
	case status.Migrating:
		return placement.Leaving
	default:
		return placement.Holds
	}
}
