// Package placement decides which peers should hold replicas of an image, and which replicas to
// create when the actual holders differ. It does no I/O. Every peer with the same view
// reaches the same decision, which is why repair needs no leader.
package placement

import (
	"cmp"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

// Peer is a candidate for holding a replica.
type Peer struct {
	Name, Zone string
	// Capacity weights its share of the images. Room is how many bytes it can accept without evicting a wanted replica.
	Capacity, Room int64
	Draining       bool
	// Durable peers are on machines that are not taken away at short notice.
	Durable bool
}

// Place picks n peers for a repository, best first, by rendezvous hashing weighted with capacity.
// A zone gets a second peer only once every zone has one. The first peer is durable, if any peer is.
// Hashing the repository, not the image, keeps images that share layers on the same peers.
func Place(repo string, peers []Peer, n int) []Peer { return extend(repo, nil, peers, n) }

// extend picks n more peers from candidates. It counts the peers in taken when it spreads over zones and looks for a durable one.
func extend(repo string, taken, candidates []Peer, n int) []Peer {
	if n <= 0 || len(candidates) == 0 {
		return nil
	}
	type ranked struct {
		Peer
		score float64
		round int // how many peers of its zone are picked before it
	}
	key := rank.KeyOf(repo)
	all := make([]ranked, len(candidates))
	for i, peer := range candidates {
		all[i] = ranked{Peer: peer, score: key.Weighted(peer.Name, peer.Capacity)}
	}
	slices.SortFunc(all, func(a, b ranked) int { return cmp.Or(cmp.Compare(b.score, a.score), cmp.Compare(a.Name, b.Name)) })
	inZone := map[string]int{}
	for _, peer := range taken {
		inZone[peer.Zone]++
	}
	first := -1
	if !anyDurable(taken) {
		first = slices.IndexFunc(all, func(r ranked) bool { return r.Durable })
	}
	if first >= 0 {
		all[first].round = -1
		inZone[all[first].Zone]++
	}
	for i := range all {
		if i != first {
			all[i].round = inZone[all[i].Zone]
			inZone[all[i].Zone]++
		}
	}
	slices.SortStableFunc(all, func(a, b ranked) int { return cmp.Compare(a.round, b.round) })
	picked := make([]Peer, min(n, len(all)))
	for i := range picked {
		picked[i] = all[i].Peer
	}
	return picked
}

func anyDurable(peers []Peer) bool {
	return slices.ContainsFunc(peers, func(p Peer) bool { return p.Durable })
}

func names(peers []Peer) []string {
	all := make([]string, len(peers))
	for i, peer := range peers {
		all[i] = peer.Name
	}
	return all
}
