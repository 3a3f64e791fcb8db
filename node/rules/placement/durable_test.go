package placement

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestEveryImageKeepsADurableReplica(t *testing.T) {
	// The peer "d" is durable, and has what the case gives it. Three others hold the image, and one has room.
	for _, tc := range []struct {
		name                      string
		d                         Candidate
		offered, kept, perishable bool
	}{
		{name: "enough replicas are not enough", d: Candidate{Peer: Peer{Room: 50}}, offered: true},
		{name: "its replica is never the surplus one", d: Candidate{Holding: Holds}, kept: true},
		{name: "nothing is displaced for it", perishable: true},
		{name: "a refusal is respected", d: Candidate{Peer{Room: 50}, Refuses}, perishable: true},
		{name: "a draining one takes nothing", d: Candidate{Peer: Peer{Room: 50, Draining: true}}},
	} {
		for repo := range 50 {
			s := Situation{Repo: fmt.Sprint(repo), Size: 10, Wanted: 2, RepairDelay: time.Minute}
			tc.d.Name, tc.d.Capacity, tc.d.Durable = "d", 100, true
			s.Live = []Candidate{tc.d, {Peer: Peer{Name: "r", Capacity: 100, Room: 50}}}
			for i := range 3 {
				s.Live = append(s.Live, Candidate{Peer{Name: fmt.Sprint("n", i), Capacity: 100}, Holds})
			}
			plan := Repair(s)
			assert.Equal(t, map[bool][]Offer{true: {{To: "d"}}}[tc.offered], plan.Offers, tc.name)
			assert.Equal(t, tc.kept, plan.Keep[0] == "d", tc.name)
			assert.Equal(t, tc.perishable, plan.Perishable, tc.name)
		}
	}
}

func TestADurableHolderThatGoesIsReplacedByAnother(t *testing.T) {
	old := Peer{Name: "old", Capacity: 100, Durable: true}
	s := Situation{Repo: "r", Size: 10, Wanted: 2, RepairDelay: time.Minute, Live: []Candidate{
		{Peer{Name: "a", Capacity: 100}, Holds}, {Peer{Name: "b", Capacity: 100}, Holds},
		{Peer: Peer{Name: "new", Capacity: 100, Room: 50, Durable: true}},
	}}
	s.Vanished = []Vanished{{Peer: old}}
	assert.Empty(t, Repair(s).Offers, "a reboot is waited for")
	s.Vanished[0].For = time.Hour
	assert.Equal(t, []Offer{{To: "new"}}, Repair(s).Offers)

	old.Draining = true
	s.Vanished, s.Live = nil, append(s.Live, Candidate{old, Holds})
	plan := Repair(s)
	assert.Equal(t, []Offer{{To: "new"}}, plan.Offers)
	assert.Contains(t, plan.Keep, "old", "its drain is not over yet")
}
