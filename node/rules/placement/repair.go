package placement

import (
	"slices"
	"time"
)

// Holding is the state of a live peer's replica of an image.
type Holding uint8

// The ways of holding an image.
const (
	Lacks   Holding = iota
	Holds           // a complete replica
	Leaving         // a complete replica that the peer wants to move elsewhere
	Refuses         // no replica, and the peer recently declined one even with displacement allowed
)

// Candidate is a live peer.
type Candidate struct {
	Peer
	Holding Holding
}

// Vanished is a holder that is no longer live, and how long it has been gone.
type Vanished struct {
	Peer
	For time.Duration
}

// Situation is one peer's view of an image and of the peers that could hold it.
type Situation struct {
	// Repo is what peers are ranked by: the image's repository, or a group within it.
	Repo     string
	Size     int64
	Wanted   int
	Live     []Candidate
	Vanished []Vanished
	// RepairDelay is how long a vanished holder may take to come back.
	RepairDelay time.Duration
	// Settled allows moves that only improve the balance.
	Settled bool
	// Restarting means that the whole mesh seems to be restarting, so that even a last replica waits for vanished holders.
	Restarting bool
}

// Offer asks a peer to fetch a replica.
type Offer struct {
	To string
	// Displace lets the peer evict older unpinned images, because no peer has room.
	Displace bool
}

// Plan is what should happen to an image.
type Plan struct {
	// Goal is the number of replicas that this mesh can have, and Copies the number it has.
	Goal, Copies int
	// Keep names the holders whose replicas are wanted. Any other replica is surplus.
	Keep []string
	// Senders are all the holders, best first. The first responsive one sends the offers.
	Senders []string
	Offers  []Offer
	// Waiting means that a vanished holder still counts, as it may come back.
	Waiting bool
	// Balancing means that the offers only improve the balance: the image has enough replicas without them.
	Balancing bool
	// Unbalanced means that there will be offers once things have settled.
	Unbalanced bool
	// Perishable means that there are durable peers, but none has a replica or room for one.
	Perishable bool
}

// groups sorts peers by what they can do for an image.
type groups struct {
	// staying, leaving and draining hold a replica.
	staying, leaving, draining []Peer
	// roomy can store the image now, and full only by evicting others.
	roomy, full []Peer
	// awaited are vanished holders that still count, because they may come back.
	awaited []Peer
}

// group also returns the number of live peers that are not draining.
func (s Situation) group() (g groups, eligible int) {
	for _, c := range s.Live {
		holds := c.Holding == Holds || c.Holding == Leaving
		if !c.Draining {
			eligible++
		}
		switch {
		case c.Draining && holds:
			g.draining = append(g.draining, c.Peer)
		case c.Draining || c.Holding == Refuses:
		case c.Holding == Holds:
			g.staying = append(g.staying, c.Peer)
		case c.Holding == Leaving:
			g.leaving = append(g.leaving, c.Peer)
		case c.Room >= s.Size:
			g.roomy = append(g.roomy, c.Peer)
		case c.Capacity >= s.Size:
			g.full = append(g.full, c.Peer)
		}
	}
	// Reboots are common, so wait for vanished holders, unless at most one replica is left.
	if len(g.staying)+len(g.leaving) > 1 || s.Restarting {
		for _, v := range s.Vanished {
			if v.For < s.RepairDelay && !v.Draining {
				g.awaited = append(g.awaited, v.Peer)
			}
		}
	}
	return g, eligible
}

// Repair compares the replicas that exist with those that are wanted, and plans the offers that close the gap.
func Repair(s Situation) Plan {
	g, eligible := s.group()
	holders := slices.Concat(g.staying, g.leaving, g.draining)
	plan := Plan{Goal: min(s.Wanted, max(eligible, 1)), Copies: len(holders), Senders: names(Place(s.Repo, holders, len(holders)))}
	keep := Place(s.Repo, g.staying, plan.Goal)
	for _, reluctant := range [][]Peer{g.leaving, g.draining} {
		keep = append(keep, extend(s.Repo, keep, reluctant, plan.Goal-len(keep))...)
	}
	plan.Keep = names(keep)
	plan.Waiting = len(g.awaited) > 0

	counted := slices.Concat(g.staying, g.awaited)
	missing := min(s.Wanted, eligible+len(g.awaited)) - len(counted)
	switch {
	case missing > 0:
		targets := extend(s.Repo, counted, g.roomy, missing)
		for _, peer := range targets {
			plan.Offers = append(plan.Offers, Offer{To: peer.Name})
		}
		// A leaving replica stays where it is if moving it would evict another image.
		for _, peer := range extend(s.Repo, slices.Concat(counted, targets), g.full, missing-len(targets)-len(g.leaving)) {
			plan.Offers = append(plan.Offers, Offer{To: peer.Name, Displace: true})
		}
	case len(g.awaited) == 0:
		plan.rebalance(s, g, keep)
	}
	// A holder that has not been met since a restart may be the durable one.
	if !anyDurable(counted) && (!s.Restarting || !plan.Waiting) {
		plan.ensureDurable(s, g)
	}
	return plan
}

// ensureDurable offers the image to a durable peer at once, however many other replicas it has. It displaces nothing:
// if the durable peers cannot hold every image, that would only leave another image without a durable replica.
func (p *Plan) ensureDurable(s Situation, g groups) {
	if !anyDurable(g.roomy) {
		p.Perishable = !anyDurable(g.leaving) && slices.ContainsFunc(s.Live, func(c Candidate) bool { return c.Durable && !c.Draining })
		return
	}
	if p.Balancing {
		p.Offers = nil
		p.Balancing = false
	}
	if offer := (Offer{To: Place(s.Repo, g.roomy, 1)[0].Name}); !slices.Contains(p.Offers, offer) {
		p.Offers = append(p.Offers, offer)
	}
	// A durable replica that is leaving or draining stays wanted until the new one is complete.
	if old := Place(s.Repo, slices.Concat(g.leaving, g.draining), 1); anyDurable(old) && !slices.Contains(p.Keep, old[0].Name) {
		p.Keep = append(p.Keep, old[0].Name)
	}
}

// rebalance moves replicas towards where Place would put them: at once into a zone
// that has none, and otherwise only when the mesh has settled.
func (p *Plan) rebalance(s Situation, g groups, keep []Peer) {
	var balancing []Offer
	zones := map[string]bool{}
	for _, peer := range keep {
		zones[peer.Zone] = true
	}
	staying := make(map[string]bool, len(g.staying))
	for _, peer := range g.staying {
		staying[peer.Name] = true
	}
	for _, peer := range Place(s.Repo, slices.Concat(g.staying, g.roomy), p.Goal) {
		switch {
		case staying[peer.Name]:
		case !zones[peer.Zone] && len(zones) < p.Goal:
			zones[peer.Zone] = true
			p.Offers = append(p.Offers, Offer{To: peer.Name})
		default:
			balancing = append(balancing, Offer{To: peer.Name})
		}
	}
	p.Unbalanced = len(balancing) > 0
	if p.Offers == nil && p.Unbalanced && s.Settled {
		p.Offers = balancing
		p.Balancing = true
	}
}
