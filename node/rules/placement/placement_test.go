package placement

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func randomPeers(r *rand.Rand) []Peer {
	peers, zones := make([]Peer, 1+r.IntN(20)), 1+r.IntN(4)
	for i := range peers {
		peers[i] = Peer{Name: fmt.Sprint("n", i), Zone: fmt.Sprint(r.IntN(zones)), Capacity: 100 << r.IntN(3), Room: 50}
	}
	return peers
}

func perZone(peers []Peer) map[string]int {
	counts := map[string]int{}
	for _, peer := range peers {
		counts[peer.Zone]++
	}
	return counts
}

func TestReplicasSpreadEvenlyOverZones(t *testing.T) {
	for seed := range uint64(1000) {
		r := rand.New(rand.NewPCG(seed, 0))
		peers, n := randomPeers(r), 1+r.IntN(7)
		placed := Place(fmt.Sprint(seed), peers, n)
		require.Len(t, slices.Compact(slices.Sorted(slices.Values(names(placed)))), min(n, len(peers)))
		used := perZone(placed)
		for zone, available := range perZone(peers) {
			for _, other := range used {
				require.True(t, used[zone] == available || used[zone] >= other-1, "seed %d: %v", seed, used)
			}
		}
	}
}

func TestSharesFollowCapacity(t *testing.T) {
	peers := []Peer{{Name: "a", Capacity: 100}, {Name: "b", Capacity: 100}, {Name: "c", Capacity: 200}, {Name: "d", Capacity: 400}}
	images := map[string]int{}
	for i := range 16_000 {
		images[Place(fmt.Sprint("repo", i), peers, 1)[0].Name]++
	}
	for _, peer := range peers {
		assert.InEpsilon(t, peer.Capacity*20, images[peer.Name], 0.06, peer.Name)
	}
}

func TestAJoinOrADeathMovesAtMostOneReplica(t *testing.T) {
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 1))
		peers, n := randomPeers(r), 1+r.IntN(5)
		with, without := Place(fmt.Sprint(seed), peers, n), Place(fmt.Sprint(seed), peers[1:], n)
		gained := slices.DeleteFunc(slices.Clone(with), func(p Peer) bool { return slices.Contains(without, p) })
		if slices.Contains(with, peers[0]) {
			require.Equal(t, peers[:1], gained, "seed %d", seed)
		} else {
			require.Empty(t, gained, "seed %d", seed)
		}
	}
}

func TestRepairConvergesOnThePlacementAndThenRests(t *testing.T) {
	for seed := range uint64(1000) {
		r := rand.New(rand.NewPCG(seed, 2))
		s := Situation{Repo: fmt.Sprint(seed), Size: 10, Wanted: 1 + r.IntN(5)}
		var eligible []Peer
		for i, peer := range randomPeers(r) {
			peer.Durable = seed%2 == 1 && r.IntN(4) == 0
			if peer.Draining = i > 0 && r.IntN(8) == 0; !peer.Draining {
				eligible = append(eligible, peer)
			}
			s.Live = append(s.Live, Candidate{peer, map[bool]Holding{true: Holds}[i == 0 || r.IntN(6) == 0]})
		}
		carryOut := func() (plan Plan) {
			for round := 0; ; round++ {
				require.Less(t, round, 4, "seed %d never rests", seed)
				if plan = Repair(s); len(plan.Offers) == 0 {
					return plan
				}
				for _, offer := range plan.Offers {
					target := &s.Live[slices.IndexFunc(s.Live, func(c Candidate) bool { return c.Name == offer.To })]
					require.True(t, target.Holding == Lacks && !target.Draining && !offer.Displace, "seed %d", seed)
					target.Holding = Holds
				}
			}
		}
		ideal, safe := Place(s.Repo, eligible, s.Wanted), carryOut()
		require.Len(t, safe.Keep, len(ideal), "seed %d", seed)
		kept := slices.DeleteFunc(slices.Clone(eligible), func(p Peer) bool { return !slices.Contains(safe.Keep, p.Name) })
		require.Len(t, perZone(kept), len(perZone(ideal)), "seed %d", seed)
		require.Equal(t, anyDurable(eligible), anyDurable(kept), "seed %d", seed)
		s.Settled = true
		require.Equal(t, names(ideal), carryOut().Keep, "seed %d", seed)
	}
}

func TestRepairCases(t *testing.T) {
	// A peer is: H holds, L would like to leave, D holds and drains, V has just vanished, X vanished long ago, r has
	// room, f is full, n refuses.
	for _, tc := range []struct {
		name, peers             string
		wanted, plain, displace int
	}{
		{"a new image gets only what is missing", "Hrrrrr", 3, 2, 0},
		{"a reboot is waited for", "HHVrr", 3, 0, 0},
		{"but not for ever", "HHXrr", 3, 1, 0},
		{"and not on the last replica", "HVVrr", 3, 2, 0},
		{"too few peers is no shortage", "HH", 3, 0, 0},
		{"a draining holder is replaced", "HHDrr", 3, 1, 0},
		{"room is used before anything is displaced", "Hrfff", 3, 1, 1},
		{"a replica that would like to leave displaces nothing", "HLff", 2, 0, 0},
		{"a refusal is respected", "Hnn", 3, 0, 0},
	} {
		s := Situation{Repo: "r", Size: 10, Wanted: tc.wanted, RepairDelay: time.Minute}
		for i, kind := range tc.peers {
			peer := Peer{Name: fmt.Sprint("n", i), Capacity: 100, Room: map[rune]int64{'r': 50, 'n': 50}[kind], Draining: kind == 'D'}
			if strings.ContainsRune("VX", kind) {
				s.Vanished = append(s.Vanished, Vanished{peer, map[rune]time.Duration{'X': time.Hour}[kind]})
			} else {
				s.Live = append(s.Live, Candidate{peer, map[rune]Holding{'H': Holds, 'D': Holds, 'L': Leaving, 'n': Refuses}[kind]})
			}
		}
		offers := map[bool]int{}
		for _, offer := range Repair(s).Offers {
			offers[offer.Displace]++
		}
		assert.Equal(t, [2]int{tc.plain, tc.displace}, [2]int{offers[false], offers[true]}, tc.name)
	}
}
