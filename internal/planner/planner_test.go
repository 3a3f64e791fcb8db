package planner

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

const repairDelay = 2 * time.Minute

func start() time.Time { return time.Unix(1_700_000_000, 0) }

// equalPeers are in three zones, and have room.
func equalPeers(n int) []placement.Peer {
	peers := make([]placement.Peer, n)
	for i := range peers {
		name := fmt.Sprintf("ip-10-0-%d-%d.eu-west-1.compute.internal", i/250, i%250)
		peers[i] = placement.Peer{Name: name, Zone: fmt.Sprint("zone-", i%3), Capacity: 100, Room: 50}
	}
	return peers
}

func heldBy(repo string, wanted int, holders ...placement.Peer) Image {
	image := Image{Repo: repo, Size: 10, Wanted: wanted, RepairDelay: repairDelay}
	for _, peer := range holders {
		image.Holders = append(image.Holders, placement.Candidate{Peer: peer, Holding: placement.Holds})
	}
	return image
}

func randomPeer(r *rand.Rand, name string) placement.Peer {
	return placement.Peer{
		Name: name, Zone: fmt.Sprint(r.IntN(3)), Capacity: 5 << r.IntN(6), Room: int64(r.IntN(30)),
		Draining: r.IntN(10) == 0, Durable: r.IntN(12) == 0,
	}
}

func randomMesh(seed uint64) (*rand.Rand, Image, []placement.Peer) {
	r := rand.New(rand.NewPCG(seed, 0))
	image := heldBy(fmt.Sprint("repo", seed), []int{1, 2, 3, 3, 5, 70, math.MaxInt32}[r.IntN(7)])
	peers := make([]placement.Peer, 1+r.IntN(90))
	for i := range peers {
		peers[i] = randomPeer(r, fmt.Sprint("n", i))
		if r.IntN(len(peers)) < 4 {
			holding := []placement.Holding{placement.Holds, placement.Holds, placement.Holds, placement.Leaving}[r.IntN(4)]
			image.Holders = append(image.Holders, placement.Candidate{Peer: peers[i], Holding: holding})
		}
	}
	if r.IntN(4) == 0 {
		image.Vanished = []Vanished{{Vanished: placement.Vanished{Peer: randomPeer(r, "gone")}}}
	}
	return r, image, peers
}

// settledPlan plans again once balancing is allowed.
func settledPlan(tracker *Tracker, image Image, peers []placement.Peer) placement.Plan {
	tracker.Plan(start(), image, slices.Values(peers))
	return tracker.Plan(start().Add(repairDelay), image, slices.Values(peers))
}

func TestTheBestFewPeersGiveTheSamePlanAsAll(t *testing.T) {
	for seed := range uint64(2000) {
		r, image, peers := randomMesh(seed)
		var all []placement.Candidate
		for _, peer := range peers {
			c := placement.Candidate{Peer: peer}
			if at := slices.IndexFunc(image.Holders, func(h placement.Candidate) bool { return h.Peer == peer }); at >= 0 {
				c = image.Holders[at]
			}
			all = append(all, c)
		}
		situation := image.situation(all)
		situation.Settled = true
		want := placement.Repair(situation)
		counted := placement.Plan{Goal: want.Goal, Copies: want.Copies, Keep: want.Keep, Senders: want.Senders}
		require.Equal(t, counted, image.Count(slices.Values(peers)), "seed %d", seed)

		var tracker Tracker
		for i := range all {
			if outright := r.IntN(2) == 0; r.IntN(5) == 0 {
				all[i].Refused(outright)
				tracker.refuse(start().Add(repairDelay), all[i].Name, outright)
			}
		}
		require.Equal(t, placement.Repair(situation), settledPlan(&tracker, image, peers), "seed %d", seed)
	}
}

func TestAChangeThatDoesNotTouchAnImageLeavesItsPlacesAlone(t *testing.T) {
	untouched := 0
	for seed := range uint64(3000) {
		r, image, peers := randomMesh(seed)
		var tracker Tracker
		before := settledPlan(&tracker, image, peers)
		at := r.IntN(len(peers))
		changed := randomPeer(r, peers[at].Name)
		live := true
		switch r.IntN(3) {
		case 0:
			changed.Name = "new"
			peers = append(peers, changed)
		case 1:
			changed = peers[at]
			live = false
			peers = slices.Delete(peers, at, at+1)
		default:
			peers[at] = changed
		}
		if slices.Contains(before.Senders, changed.Name) || tracker.Touches(changed, live) {
			continue
		}
		untouched++
		var fresh Tracker
		after := settledPlan(&fresh, image, peers)
		require.Equal(t, tracker.places, fresh.places, "seed %d", seed)
		require.Equal(t, before.Keep, after.Keep, "seed %d", seed)
		require.Len(t, after.Offers, len(before.Offers), "seed %d", seed)
	}
	assert.Greater(t, untouched, 1000)
}

func TestAJoinTouchesOnlyItsShareOfTheImages(t *testing.T) {
	peers := equalPeers(301)
	touched := 0
	for i := range 1000 {
		repo := fmt.Sprint("repo", i)
		var tracker Tracker
		tracker.Plan(start(), heldBy(repo, 3, placement.Place(repo, peers[1:], 3)...), slices.Values(peers[1:]))
		if tracker.Touches(peers[0], true) {
			touched++
			assert.Contains(t, placement.Place(repo, peers, 3), peers[0])
		}
	}
	assert.InDelta(t, 10, touched, 9)
}

func TestAnImageSettlesWhileOtherPeersComeAndGo(t *testing.T) {
	peers := equalPeers(60)
	newcomer := placement.Place("repo", peers, 1)[0]
	others := slices.DeleteFunc(slices.Clone(peers), func(p placement.Peer) bool { return p == newcomer })
	image := heldBy("repo", 1, others[0])
	var tracker Tracker
	for second := range int(repairDelay.Seconds()) {
		now := start().Add(time.Duration(second) * time.Second)
		churned := append(slices.Clone(others[:1+second%50]), newcomer)
		plan := tracker.Plan(now, image, slices.Values(churned))
		require.Empty(t, plan.Offers)
		require.Equal(t, start().Add(repairDelay), tracker.Schedule(now, image, plan, false))
	}
	plan := tracker.Plan(start().Add(repairDelay), image, slices.Values(peers))
	assert.Equal(t, []placement.Offer{{To: newcomer.Name}}, plan.Offers)
	assert.Equal(t, Balancing, Priority(image, plan, plan.Offers[0]))

	// Another place has to stand for as long again.
	assert.Empty(t, tracker.Plan(start().Add(repairDelay), image, slices.Values(others)).Offers)
}

func TestALastReplicaWaitsOnlyForWhatLooksLikeARestartOfTheMesh(t *testing.T) {
	gone := func(cause Cause, since time.Duration) Vanished {
		return Vanished{Vanished: placement.Vanished{Peer: placement.Peer{Name: fmt.Sprint("gone", cause, since)}, For: since}, Cause: cause}
	}
	peers := equalPeers(6)
	for _, tc := range []struct {
		name        string
		heldAtStart bool
		vanished    []Vanished
		offers      int
		next        time.Duration
	}{
		{"all start again", true, []Vanished{gone(Unmet, 119*time.Second), gone(Unmet, 119*time.Second)}, 0, time.Second},
		{"some never do", true, []Vanished{gone(Unmet, repairDelay), gone(Unmet, repairDelay)}, 2, time.Second},
		{"a new peer has no reason to wait", false, []Vanished{gone(Unmet, 0), gone(Unmet, 0)}, 2, time.Second},
		{"all are being stopped", false, []Vanished{gone(Left, 0), gone(Left, leaveGrace-time.Millisecond)}, 0, time.Millisecond},
		{"only those two were", false, []Vanished{gone(Left, 0), gone(Left, leaveGrace)}, 2, time.Second},
		{"one has died", true, []Vanished{gone(Left, 0), gone(Died, 0)}, 2, time.Second},
	} {
		image := heldBy("repo", 3, peers[0])
		image.Vanished = tc.vanished
		tracker := Tracker{HeldAtStart: tc.heldAtStart}
		plan := tracker.Plan(start(), image, slices.Values(peers))
		assert.Len(t, plan.Offers, tc.offers, tc.name)
		assert.Equal(t, tc.next, tracker.Schedule(start(), image, plan, false).Sub(start()), tc.name)
	}
}

func TestAHolderIsNotWaitedForOnceANewPeerHasJoined(t *testing.T) {
	peers := equalPeers(6)
	image := heldBy("app", 3, peers[:2]...)
	image.Vanished = []Vanished{{Vanished: placement.Vanished{Peer: placement.Peer{Name: "gone"}, For: time.Second}, Cause: Left}}
	var tracker Tracker
	assert.Empty(t, tracker.Plan(start(), image, slices.Values(peers)).Offers)
	for _, joined := range equalPeers(50)[6:] {
		assert.True(t, tracker.Touches(joined, true), "wherever it ranks")
	}
	image.Vanished[0].Replaced = true
	assert.Len(t, tracker.Plan(start(), image, slices.Values(peers)).Offers, 1)
}

func TestARepairKeepsItsTargetsWhilePeersJoin(t *testing.T) {
	all := equalPeers(100)
	for repo := range 20 {
		image := heldBy(fmt.Sprint("app", repo), 3, all[0])
		var tracker Tracker
		first := slices.Clone(tracker.Plan(start(), image, slices.Values(all[:4])).Offers)
		require.Len(t, first, 2)
		for size := 5; size <= len(all); size += 19 {
			assert.ElementsMatch(t, first, tracker.Plan(start(), image, slices.Values(all[:size])).Offers)
		}

		tracker.Replied(start(), first[0], NoRoom)
		left := slices.DeleteFunc(slices.Clone(all), func(p placement.Peer) bool { return p.Name == first[1].To })
		offers := tracker.Plan(start(), image, slices.Values(left)).Offers
		assert.Len(t, offers, 2)
		assert.NotContains(t, offers, first[0], "it has refused")
		assert.NotContains(t, offers, first[1], "it has gone")
	}
}

func TestEveryImageGetsASecondReplicaBeforeAnyGetsAThird(t *testing.T) {
	peers := equalPeers(6)
	priorities := func(image Image) (all []int) {
		plan := new(Tracker).Plan(start(), image, slices.Values(peers))
		for _, offer := range plan.Offers {
			all = append(all, Priority(image, plan, offer))
		}
		return all
	}
	last := heldBy("app", 3, peers[0])
	assert.Equal(t, []int{1, 2}, priorities(last))
	assert.False(t, last.OnLastReplica(), "it is new")
	last.Vanished = []Vanished{{Replaced: true}}
	assert.True(t, last.OnLastReplica())

	for i := range 3 {
		peers[i].Draining = true
	}
	drained := heldBy("app", 3, peers[:3]...)
	assert.Equal(t, []int{0, 1, 2}, priorities(drained))
	assert.True(t, drained.OnLastReplica())

	assert.False(t, Outdated(drained, 2))
	repaired := heldBy("app", 3, peers[3:]...)
	assert.True(t, Outdated(repaired, 2))
	assert.False(t, Outdated(repaired, 3), "it is for a zone or a durable peer")
}

func TestAnImageForEveryPeerIsOfferedInBatchesAndToEachOnce(t *testing.T) {
	peers := equalPeers(500)
	image := heldBy("repo", math.MaxInt32, peers[0])
	var tracker Tracker
	offered := map[string]int{}
	for now := start(); now.Before(start().Add(repeatAfter)); {
		plan := tracker.Plan(now, image, slices.Values(peers))
		batch := tracker.Send(now, plan)
		require.LessOrEqual(t, len(batch), batchSize)
		for _, offer := range batch {
			offered[offer.To]++
			require.Equal(t, 1, offered[offer.To])
		}
		require.Empty(t, tracker.Send(now, plan))
		now = tracker.Schedule(now, image, plan, false)
	}
	assert.Len(t, offered, 499)
	later := start().Add(2 * repeatAfter)
	assert.Len(t, tracker.Send(later, tracker.Plan(later, image, slices.Values(peers))), batchSize, "those that still lack it are asked again")
}

func TestARefusalSendsTheOfferElsewhereForAWhile(t *testing.T) {
	peers := equalPeers(9)
	image := heldBy("repo", 2, peers[0])
	var tracker Tracker
	offerAt := func(now time.Time) placement.Offer { return tracker.Plan(now, image, slices.Values(peers)).Offers[0] }
	first := offerAt(start())
	assert.False(t, tracker.Replied(start(), first, Answer(10, 5, func(bytes int64) bool { return bytes <= 10 })))
	assert.Equal(t, first, offerAt(start()))
	assert.True(t, tracker.Replied(start(), first, Answer(10, 0, func(int64) bool { return false })))
	second := offerAt(start())
	assert.NotEqual(t, first, second)
	later := start().Add(time.Minute)
	assert.Equal(t, second, offerAt(later), "it may be fetching the image")
	assert.True(t, tracker.Replied(later, second, NoRoom))
	assert.Equal(t, first, offerAt(later))
}

func TestALargeRepositorySpreadsAndASmallOneStaysTogether(t *testing.T) {
	peers := equalPeers(8)
	for i := range peers {
		peers[i].Zone = ""
	}
	replicas := map[string]int{}
	minutes := map[time.Duration]int{}
	regrouped := 0
	for i := range 3000 {
		digest := fmt.Sprint("sha256:", i)
		require.Equal(t, "repo", GroupOf(digest, groupSize).Key("repo"))
		group := GroupOf(digest, 3000)
		for _, peer := range placement.Place(group.Key("repo"), peers, 3) {
			replicas[peer.Name]++
		}
		minutes[group.Delay.Truncate(time.Minute)]++
		if GroupOf(digest, 2048).Index != group.Index {
			regrouped++
		}
	}
	for _, peer := range peers {
		assert.InEpsilon(t, 3000*3/8, replicas[peer.Name], 0.3)
	}
	for _, moves := range minutes {
		assert.LessOrEqual(t, moves, 75)
	}
	assert.InEpsilon(t, 1500, regrouped, 0.1)
}

func TestPeersThatCountARepositoryDifferentlyAgreeOnTheSender(t *testing.T) {
	peers := equalPeers(8)
	image := heldBy("repo", 3, peers...)
	want := image.Count(slices.Values(peers)).Senders
	image.Group.Index = 5
	assert.Equal(t, want, image.Count(slices.Values(peers)).Senders)
}

func TestOffersUnderWayStandWhenTheImageChangesItsGroup(t *testing.T) {
	peers := equalPeers(50)
	image := heldBy("repo", 3, peers[0])
	var tracker, fresh Tracker
	offered := tracker.Plan(start(), image, slices.Values(peers)).Offers
	image.Group = Group{Index: 1}
	require.NotEqual(t, offered, fresh.Plan(start(), image, slices.Values(peers)).Offers)
	assert.Equal(t, offered, tracker.Plan(start(), image, slices.Values(peers)).Offers)

	image.Holders = heldBy("repo", 3, placement.Place("repo", peers, 3)...).Holders
	assert.True(t, settledPlan(&tracker, image, peers).Balancing, "once replicated, it moves to its new group's places")
}

func TestGoldenGroups(t *testing.T) {
	var text strings.Builder
	for _, images := range []int{32, 33, 64, 65, 3000} {
		for i := range 4 {
			fmt.Fprintln(&text, images, GroupOf(fmt.Sprint("sha256:", i), images).Key("docker.io/team/app"))
		}
	}
	golden.Equal(t, "groups", text.String())
}

func BenchmarkPlanner(b *testing.B) {
	for _, n := range []int{1000, 5000} {
		peers := equalPeers(n)
		live := slices.Values(peers)
		image := heldBy("repo", 3, placement.Place("repo", peers, 3)...)
		var tracker Tracker
		tracker.Plan(start(), image, live)
		everywhere := heldBy("repo", math.MaxInt32, peers...)
		// What a plan would cost if all peers were handed to package placement.
		all := image.situation(heldBy("repo", 3, peers...).Holders)
		for i := 3; i < n; i++ {
			all.Live[i].Holding = placement.Lacks
		}
		for _, step := range []struct {
			name string
			run  func()
		}{
			{"Count", func() { image.Count(live) }},
			{"Touches", func() { tracker.Touches(peers[7], true) }},
			{"Plan", func() { tracker.Plan(start(), image, live) }},
			{"PlanEverywhere", func() { new(Tracker).Plan(start(), everywhere, live) }},
			{"RepairOverAllPeers", func() { placement.Repair(all) }},
		} {
			b.Run(fmt.Sprint(step.name, "/", n), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					step.run()
				}
			})
		}
	}
}
