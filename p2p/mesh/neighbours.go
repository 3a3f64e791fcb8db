package mesh

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// In a mesh of up to fullMesh live members, all are neighbours.
	fullMesh = 33
	// In a larger one, they are next to each other on one of four rings. All but the first ring keep each zone together.
	rings = 4
)

// neighbourList is the result of neighboursOf for one epoch.
type neighbourList struct {
	epoch uint64
	names []string
}

// Neighbours names the live peers to which this one keeps a connection, in sorted order: all others in a mesh of up
// to 33, and otherwise up to eight, most of them in its zone. A call to any other peer usually begins with a handshake.
//
// Peers with the same member list are each other's neighbours, and a path of about log N neighbours joins
// any two. A member that comes or goes changes only the lists of its own neighbours. Do not modify the result.
func (m *Mesh) Neighbours() []string {
	view := m.View()
	if last := m.linked.Load(); last != nil && last.epoch == view.Epoch {
		return last.names
	}
	names := neighboursOf(m.cfg.Name, view)
	m.linked.Store(&neighbourList{view.Epoch, names})
	return names
}

func neighboursOf(self string, view *View) []string {
	var names []string
	if len(view.Live) <= fullMesh {
		names = slices.Clone(view.Live)
	} else {
		for ring := range rings {
			before, after := ringNeighbours(ring, self, view)
			names = append(names, before, after)
		}
	}
	slices.Sort(names)
	return slices.Clip(slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == self }))
}

// ringPlace is a member's place on a ring.
type ringPlace struct {
	zone  string
	score uint64
	name  string
}

func (p ringPlace) compare(other ringPlace) int {
	return cmp.Or(cmp.Compare(p.zone, other.zone), cmp.Compare(p.score, other.score))
}

// ringNeighbours returns the live members on either side of self.
func ringNeighbours(ring int, self string, view *View) (before, after string) {
	key := rank.KeyOf(fmt.Sprint("ring ", ring))
	placeOf := func(member *Member) ringPlace {
		place := ringPlace{score: key.Score(member.Name), name: member.Name}
		if ring > 0 {
			place.zone = member.Zone
		}
		return place
	}
	ownMember := view.Member(self)
	own := placeOf(&ownMember)
	// compareOnward orders places as they are met on the way round from own.
	compareOnward := func(a, b ringPlace) int {
		if (a.compare(own) > 0) != (b.compare(own) > 0) {
			return b.compare(a)
		}
		return a.compare(b)
	}
	var first, last ringPlace
	for i := range view.Members {
		member := &view.Members[i]
		if !member.Live() || member.Name == self {
			continue
		}
		place := placeOf(member)
		if first.name == "" || compareOnward(place, first) < 0 {
			first = place
		}
		if last.name == "" || compareOnward(place, last) > 0 {
			last = place
		}
	}
	return last.name, first.name
}
