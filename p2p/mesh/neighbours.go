package mesh

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// In a mesh of up to fullMesh live members, all are neighbours.
	fullMesh = 33
	// In a larger one, they are next to each other on one of four rings. All but the first ring keep each zone together.
	rings = 4
)

// Neighbours names the live peers to which this one keeps a connection, in sorted order: all others in a mesh of up
// to 33, and otherwise up to eight, most of them in its zone. A call to any other peer usually begins with a handshake.
//
// Peers with the same member list are each other's neighbours, and a path of about log N neighbours joins
// any two. A member that comes or goes changes only the lists of its own neighbours. Do not modify the result.
func (m *Mesh) Neighbours() []string {
	m.linked.mu.Lock()
	defer m.linked.mu.Unlock()
	return m.linked.update(m.cfg.Name, m.View())
}

// neighbourhood is a peer's neighbours in the last view that they were asked for.
type neighbourhood struct {
	mu    sync.Mutex
	view  *View
	rings [rings]ring
	names []string
}

// update looks only at the members that have changed, unless this peer or a neighbour has moved or gone. The caller holds mu.
func (n *neighbourhood) update(self string, view *View) []string {
	older := n.view
	n.view = view
	if older != nil && older.PlacementEpoch == view.PlacementEpoch {
		return n.names
	}
	moved := func(name string) bool {
		now := view.Member(name)
		return !now.Live() || now.Zone != older.Member(name).Zone
	}
	if older == nil || moved(self) || slices.ContainsFunc(n.names, moved) {
		older = nil
		for i := range n.rings {
			n.rings[i] = newRing(i, view.Member(self))
		}
	}
	for _, member := range view.ChangesSince(older) {
		if member.Live() && member.Name != self {
			for i := range n.rings {
				n.rings[i].consider(&member)
			}
		}
	}
	var names []string
	if len(view.Live) <= fullMesh {
		names = slices.Clone(view.Live)
	} else {
		for _, r := range n.rings {
			names = append(names, r.before.name, r.after.name)
		}
	}
	slices.Sort(names)
	n.names = slices.Clip(slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == self }))
	return n.names
}

// ring finds the members on either side of this peer, in one order of the members.
type ring struct {
	key                rank.Key
	byZone             bool
	own, before, after ringPlace
}

type ringPlace struct {
	zone  string
	score uint64
	name  string
}

func (p ringPlace) less(other ringPlace) bool {
	return cmp.Or(strings.Compare(p.zone, other.zone), cmp.Compare(p.score, other.score)) < 0
}

func newRing(number int, self Member) ring {
	r := ring{key: rank.KeyOf(fmt.Sprint("ring ", number)), byZone: number > 0}
	r.own = r.placeOf(&self)
	return r
}

func (r *ring) placeOf(member *Member) ringPlace {
	place := ringPlace{score: r.key.Score(member.Name), name: member.Name}
	if r.byZone {
		place.zone = member.Zone
	}
	return place
}

func (r *ring) consider(member *Member) {
	place := r.placeOf(member)
	if r.after.name == "" || r.comesFirst(place, r.after) {
		r.after = place
	}
	if r.before.name == "" || r.comesFirst(r.before, place) {
		r.before = place
	}
}

// comesFirst reports whether a is met before b on the way round from this peer.
func (r *ring) comesFirst(a, b ringPlace) bool {
	if r.own.less(a) != r.own.less(b) {
		return b.less(a)
	}
	return a.less(b)
}
