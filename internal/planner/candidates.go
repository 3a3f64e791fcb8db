package planner

import (
	"cmp"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

// maxSelected is the most replicas for which selecting the best peers is cheaper than sorting them all.
const maxSelected = 64

// fit is what placement asks of a peer's space.
type fit uint8

const (
	roomy fit = iota
	full
	unfit
	fits
)

func fitOf(c placement.Candidate, size int64) fit {
	switch {
	case c.Holding == placement.Refuses:
		return unfit
	case c.Room >= size:
		return roomy
	case c.Capacity >= size:
		return full
	default:
		return unfit
	}
}

type scored struct {
	candidate placement.Candidate
	score     float64
}

func better(a, b scored) int {
	if a.score != b.score {
		return cmp.Compare(b.score, a.score)
	}
	return cmp.Compare(a.candidate.Name, b.candidate.Name)
}

// zoneBest has a zone's best peers of each kind, best first.
type zoneBest struct{ durable, other [fits][]scored }

func (z *zoneBest) like(c placement.Candidate, size int64) *[]scored {
	if c.Durable {
		return &z.durable[fitOf(c, size)]
	}
	return &z.other[fitOf(c, size)]
}

// candidates returns the holders, and those other peers that placement could choose. Placement tells peers
// apart by zone, space and durability, and otherwise goes by score, so it is enough to keep the best Wanted of
// each kind. That gives the same plan as all live peers would, from one pass that neither copies nor sorts them.
// The peers that have been offered a replica are kept too.
func (i Image) candidates(live Live, refusals map[string]refusal, offered []placement.Offer) []placement.Candidate {
	holds := make(map[string]bool, len(i.Holders))
	for _, holder := range i.Holders {
		holds[holder.Name] = true
	}
	key := rank.KeyOf(i.key())
	all := slices.Clone(i.Holders)
	zones := map[string]*zoneBest{}
	for peer := range live {
		if peer.Draining {
			continue
		}
		c := placement.Candidate{Peer: peer}
		if refused, found := refusals[peer.Name]; found {
			c.Refused(refused.outright)
		}
		if peer.Name == i.Unable {
			c.Refused(true)
		}
		if i.Wanted > maxSelected || offersTo(offered, peer.Name) {
			if !holds[peer.Name] {
				all = append(all, c)
			}
			continue
		}
		zone := zones[peer.Zone]
		if zone == nil {
			zone = &zoneBest{}
			zones[peer.Zone] = zone
		}
		best := zone.like(c, i.Size)
		next := scored{candidate: c, score: key.Weighted(peer.Name, peer.Capacity)}
		keep := max(i.Wanted, 1)
		if len(*best) == keep && better(next, (*best)[keep-1]) > 0 || holds[peer.Name] {
			continue
		}
		at, _ := slices.BinarySearchFunc(*best, next, better)
		*best = slices.Insert(*best, at, next)
		*best = (*best)[:min(len(*best), keep)]
	}
	for _, zone := range zones {
		for _, best := range slices.Concat(zone.durable[:], zone.other[:]) {
			for _, s := range best {
				all = append(all, s.candidate)
			}
		}
	}
	return all
}
