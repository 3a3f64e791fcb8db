package sim

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

var (
	schedules     = flag.Uint64("schedules", 200, "how many random fault schedules to try")
	firstSchedule = flag.Uint64("first-schedule", 1, "the seed of the first")
)

// faults is a fault schedule: a random scenario that ends with every fault undone.
type faults struct {
	*rand.Rand
	strings.Builder
	zones, images int
	// calm has no faults, tight has caches that fill, and wipes loses disks.
	calm, tight, wipes bool
}

func (s *faults) linef(format string, args ...any) { fmt.Fprintf(s, format+"\n", args...) }
func (s *faults) oneOf(choices ...string) string   { return choices[s.IntN(len(choices))] }
func (s *faults) zone() string                     { return string(rune('a' + s.IntN(s.zones))) }
func (s *faults) image() string                    { return fmt.Sprint("i", s.IntN(s.images)) }

func (s *faults) size() string {
	disk := "100GB"
	if s.tight {
		disk = s.oneOf("150MB", "400MB", "600MB", "1GB")
	}
	return fmt.Sprintf("nodes: %d, link: %s, disk: %s", 1+s.IntN(6), s.oneOf("1Gbit", "1Gbit", "400Mbit", "100Mbit"), disk)
}

func newSchedule(seed uint64) *faults {
	s := &faults{Rand: rand.New(rand.NewPCG(seed, 0))}
	s.zones, s.images, s.calm, s.tight, s.wipes = 1+s.IntN(3), 1+s.IntN(5), s.IntN(8) == 0, s.IntN(3) == 0, s.IntN(3) == 0
	s.linef("zones:")
	for i := range s.zones + s.IntN(2) {
		s.linef("  - {name: %c, %s}", 'a'+i%s.zones, s.size())
	}
	s.linef("upstream: {link: %s}\nreplicas: %d\nrepairDelay: %s", s.oneOf("100Mbit", "1Gbit"), 1+s.IntN(4), s.oneOf("0s", "20s", "2m"))
	s.linef("layers: {base: 40MB}\nimages:")
	for i := range s.images {
		s.linef("  - {name: i%d, layers: [%s%dMB, %s]%s}", i, s.oneOf("", "base, "), 1+s.IntN(200), s.oneOf("4kB", "100kB", "20MB"),
			s.oneOf("", "", ", cached: true", ", replicas: 2", ", pinned: true, cached: true"))
	}
	s.linef("events:")
	var at time.Duration
	for range 4 + s.IntN(16) {
		s.linef("  - {at: %dms, %s}", at.Milliseconds(), s.event())
		// Most events strike in mid-rollout, or before gossip has caught up.
		gap := []time.Duration{400 * time.Millisecond, 2 * time.Second, 10 * time.Second, 3 * time.Minute}[s.IntN(4)]
		at += time.Duration(s.Int64N(int64(gap)))
	}
	for _, event := range []string{"heal: all", "revive: all", "upstream: up"} {
		s.linef("  - {at: %dms, %s}", at.Milliseconds(), event)
	}
	return s
}

func (s *faults) event() string {
	some := s.oneOf("nodes: 1", "nodes: 1", "nodes: 2", "zone: "+s.zone(), "holdersOf: "+s.image()+", nodes: "+s.oneOf("1", "2"))
	kind := s.IntN(20)
	if s.calm {
		kind %= 10
	}
	switch {
	case kind < 8:
		return fmt.Sprintf("pull: %s, nodes: %s%s", s.image(), s.oneOf("1", "3", "all", "all"),
			s.oneOf("", "", ", over: 3s", ", batch: 2", ", again: true"))
	case kind < 9:
		return "push: " + s.image()
	case kind < 10:
		return fmt.Sprintf("join: {zone: %s, %s}", s.zone(), s.size())
	case kind < 13:
		return fmt.Sprintf("kill: {%s, process: %s}", some, s.oneOf("true", "false"))
	case kind < 14:
		return fmt.Sprintf("revive: {nodes: %s, wiped: %t}", s.oneOf("1", "all"), s.wipes)
	case kind < 17:
		return "upstream: " + s.oneOf("up", "down", "down", "silent")
	case kind < 18:
		return fmt.Sprintf("partition: {%s, offline: %s}", some, s.oneOf("true", "false"))
	case kind < 19:
		return "heal: all"
	default:
		return fmt.Sprintf("churn: {rate: 4/m, for: 1m, downtime: %s, reboot: %t, pull: %s}", s.oneOf("1s", "30s"), !s.wipes, s.image())
	}
}

// broken lists the promises that a finished run did not keep.
func (s *faults) broken(m *mesh, r *Result) (promises []string) {
	check := func(kept bool, format string, args ...any) {
		if !kept {
			promises = append(promises, fmt.Sprintf(format, args...))
		}
	}
	check(r.Settled, "the mesh never came to rest")
	check(m.world.network.Cycles == 0, "downloads read from each other in a ring")
	check(m.rewinds == 0, "a tag moved back")
	for _, p := range m.world.pulls {
		which := fmt.Sprintf("the pull of %s on %s from %s to %s", p.image.Name, p.node.name, p.from, p.to)
		check(!p.avoidable, "%s failed, with upstream or a complete replica in reach", which)
		check(p.outcome != succeeded || p.version.number >= p.newest.number ||
			p.fellBack, "%s got an old digest while upstream answered", which)
	}
	var distinct int64
	for b := range m.stored {
		distinct += b.size
	}
	if s.calm && !s.tight {
		// A node that joins may become a tree's coordinator, and give a second lease for a second or two.
		joins := strings.Count(s.String(), "join:")
		copies := 1.05
		if !m.world.scenario.Peer.MeteredUpstream {
			copies++ // to speed up slow holders
		}
		check(float64(r.UpstreamBytes) <= copies*float64(distinct)+float64(2*joins)*float64(m.world.scenario.Upstream.Link),
			"upstream sent %d bytes for %d", r.UpstreamBytes, distinct)
	}
	for _, p := range m.peers {
		var stored int64
		for b := range p.blobs {
			stored += b.size
		}
		check(!r.Settled || stored == p.used &&
			stored <= p.pool.Disk, "%s stores %d bytes, counts %d and may use %d", p.name, stored, p.used, p.pool.Disk)
	}
	zonesOf := func(peers []*peer) int {
		zones := map[*zone]bool{}
		for _, p := range peers {
			zones[p.zone] = true
		}
		return len(zones)
	}
	running := slices.DeleteFunc(slices.Clone(m.peers), func(p *peer) bool { return !p.running })
	for _, record := range m.records {
		name := fmt.Sprintf("version %d of %s", record.number, record.image.Name)
		holders := slices.DeleteFunc(slices.Clone(running), func(p *peer) bool { return !record.heldBy(p) })
		check(len(holders) == record.completeCount, "%s has %d replicas, and %d are counted", name, len(holders), record.completeCount)
		onDisk := slices.ContainsFunc(m.peers, record.heldBy)
		hadOne := slices.ContainsFunc(record.history, func(c Count) bool { return c.Value > 0 })
		check(onDisk || !hadOne || s.wipes || s.tight && !record.image.Pinned, "%s lost its last replica, and no disk was lost", name)
		if goal := min(m.wanted(record.image), len(running)); len(holders) > 0 && !s.tight {
			check(len(holders) >= goal, "%s has %d of %d replicas", name, len(holders), goal)
			check(zonesOf(holders) >= min(goal, zonesOf(running)), "%s is in only %d zones", name, zonesOf(holders))
		}
	}
	return promises
}

func TestRandomFaultSchedulesBreakNoPromise(t *testing.T) {
	var pulls, failed, replicas, evicted, broken int
	for seed := *firstSchedule; seed < *firstSchedule+*schedules; seed++ {
		s := newSchedule(seed)
		texts := []string{s.String()}
		if s.calm && !s.tight {
			texts = append(texts, s.String()+"meteredUpstream: true\n")
		}
		for _, text := range texts {
			parsed, err := scenario.Parse("schedule", strings.NewReader(text))
			require.NoError(t, err, text)
			m := newMesh(newWorld(parsed, seed, picks{}))
			settled, err := m.world.run(t.Context(), "", nil)
			require.NoError(t, err)
			r := m.result(settled)
			if promises := s.broken(m, r); len(promises) > 0 {
				t.Errorf("schedule %d: %s\nRepeat it with kuik-sim run --seed %d:\n%s", seed, strings.Join(promises, "; "), seed, text)
				broken++
				require.Less(t, broken, 20)
			}
			pulls, failed, replicas, evicted = pulls+len(m.world.pulls), failed+r.Pulls.Failed, replicas+r.CopiesMade, evicted+r.CopiesEvicted
		}
	}
	t.Logf("%d schedules: %d pulls, of which %d failed; %d replicas made and %d evicted", *schedules, pulls, failed, replicas, evicted)
}
