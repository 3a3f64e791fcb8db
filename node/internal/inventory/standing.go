package inventory

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// Standing is where one image stands, as far as this peer knows.
type Standing struct {
	ID     ID
	Image  *record.Image
	Demand record.Demand
	// Unwanted is set for an image that has expired or been evicted, and has no pin.
	Unwanted bool
	// Contents is what a complete replica has.
	Contents Contents
	// Whole is whether the copies counted cover every kept platform, and Complete whether they have the extras too.
	Whole, Complete bool
	// Footprint is the disk space that one copy takes.
	Footprint int64
	// SettlesAt is when copies may start to move merely for balance.
	SettlesAt time.Time
	Own       record.Claim
	// Holds is whether this peer's copy is one of those counted, and Keeps whether it is a wanted one.
	Holds, Keeps bool
	Situation    placement.Situation
	Plan         placement.Plan
}

// Unwanted reports whether an image has expired or been evicted. A pin overrides both.
func (inv *Inventory) Unwanted(repo string, image *record.Image) bool {
	return inv.lapsed(image) && !inv.Ledger.Demand(repo, image).Pinned()
}

func (inv *Inventory) lapsed(image *record.Image) bool {
	return image.Tombstoned() || time.Since(image.LastUsed.Time()) > inv.Expiry
}

// Servable reports whether some live peer has all that a runtime on this node could ask for.
func (inv *Inventory) Servable(image *record.Image) bool {
	view := inv.Mesh.View()
	// A platform that has just joined the cluster is no reason to give the others an older image.
	platforms := []string{view.Member(inv.Mesh.Name()).Platform}
	if len(inv.Platforms) > 0 {
		platforms = inv.Platforms
	}
	return slices.ContainsFunc(image.Claims, func(c record.Claim) bool { return c.Covers(platforms) && view.Member(c.Peer).Live() })
}

// Assess applies the placement rules to an image.
func (inv *Inventory) Assess(repo string, image *record.Image) Standing {
	view, self, now := inv.Mesh.View(), inv.Mesh.Name(), time.Now()
	_, changedAt := inv.cluster(view)
	s := Standing{ID: ID{repo, image.Root.Digest}, Image: image, Demand: inv.Ledger.Demand(repo, image), Own: image.Claim(self)}
	s.Unwanted = inv.lapsed(image) && !s.Demand.Pinned()
	s.Contents = inv.Contents(image)
	for _, item := range s.Contents.Items() {
		s.Footprint += store.Footprint(item.Size)
	}
	marks := attainable(image, view, s.Contents.Platforms)
	s.Whole = len(marks) == len(s.Contents.Platforms)
	marks = withAttainableExtras(image, view, marks, s.Contents.Extras)
	s.Complete = len(marks) == len(s.Contents.Marks())

	s.Situation = placement.Situation{
		Repo: repo, Size: s.Footprint, Wanted: s.Demand.Wanted(inv.Replicas), RepairDelay: inv.RepairDelay,
		Live: make([]placement.Candidate, 0, len(view.Live)),
	}
	for _, member := range view.Members {
		claim := image.Claim(member.Name)
		if claimed := claim.Stamp.Time(); claimed.After(changedAt) && claimed.Before(now) {
			changedAt = claimed
		}
		peer := placement.Peer{Name: member.Name, Zone: member.Zone, Capacity: member.Capacity, Room: member.Room, Draining: member.Draining, Durable: member.Durable}
		switch holds := claim.Covers(marks); {
		case member.Live():
			s.Situation.Live = append(s.Situation.Live, placement.Candidate{Peer: peer, Holding: holding(holds, claim.Leaving)})
		case holds:
			s.Situation.Vanished = append(s.Situation.Vanished, placement.Vanished{Peer: peer, For: now.Sub(member.Since)})
		}
	}
	s.Situation.Vanished = append(s.Situation.Vanished, inv.unseen(image, view, marks)...)
	s.SettlesAt = placement.SettlesAt(changedAt, inv.RepairDelay)
	s.Situation.Settled = now.After(s.SettlesAt)
	s.Plan = placement.Repair(s.Situation)
	s.Holds, s.Keeps = s.Own.Covers(marks), slices.Contains(s.Plan.Keep, self)
	return s
}

// unseen lists the holders that this peer has not met since it started. They may be starting too.
func (inv *Inventory) unseen(image *record.Image, view *mesh.View, marks []string) []placement.Vanished {
	var vanished []placement.Vanished
	for _, claim := range image.Claims {
		if view.Member(claim.Peer).Name == "" && claim.Covers(marks) {
			vanished = append(vanished, placement.Vanished{Peer: placement.Peer{Name: claim.Peer}, For: time.Since(inv.started)})
		}
	}
	return vanished
}

func holding(holds, leaving bool) placement.Holding {
	switch {
	case holds && leaving:
		return placement.Leaving
	case holds:
		return placement.Holds
	default:
		return placement.Lacks
	}
}

// attainable returns the kept platforms that the best live copy covers. While upstream
// cannot supply a new platform, the copies of the others are still worth repairing.
func attainable(image *record.Image, view *mesh.View, kept []string) []string {
	var best []string
	for _, claim := range image.Claims {
		if claim.Platforms == "" || !view.Member(claim.Peer).Live() {
			continue
		}
		if claim.Covers(kept) {
			return kept
		}
		covered := slices.DeleteFunc(slices.Clone(kept), func(platform string) bool { return !claim.Covers([]string{platform}) })
		if len(covered) > len(best) {
			best = covered
		}
	}
	return best
}

// withAttainableExtras adds the extras' mark to the platforms if a live replica has them all.
// Until one has, the replicas without the extras are still worth repairing.
func withAttainableExtras(image *record.Image, view *mesh.View, platforms []string, extras []record.Item) []string {
	if len(extras) == 0 {
		return platforms
	}
	marks := append(slices.Clone(platforms), record.ExtrasMark(extras))
	if slices.ContainsFunc(image.Claims, func(c record.Claim) bool { return c.Covers(marks) && view.Member(c.Peer).Live() }) {
		return marks
	}
	return platforms
}
