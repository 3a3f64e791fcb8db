package wave_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	size = 400 << 20
	link = 50 << 20 // bytes a second
	step = 10 * time.Millisecond
)

// world is a small model of downloads that do as they are advised, over links shared fairly.
type world struct {
	wave     *wave.Wave
	now      time.Time
	peers    []*download
	upstream int64
	crossed  int64
}

type download struct {
	wave.Report
	link     int64
	uplink   int64 // if it differs
	dead     bool
	reportAt time.Time
	finished time.Duration
}

func newWorld() *world { return &world{wave: &wave.Wave{}, now: time.Unix(0, 0)} }

func (w *world) join(zone string) *download {
	d := &download{Report: wave.Report{Peer: fmt.Sprint("n", len(w.peers)), Zone: zone, Size: size}, link: link}
	w.peers = append(w.peers, d)
	w.report(d)
	return d
}

func (w *world) holder(zone string) {
	d := &download{Report: wave.Report{Peer: fmt.Sprint("n", len(w.peers)), Zone: zone, State: wave.Complete, Offset: size}, link: link}
	w.peers = append(w.peers, d)
	w.report(d)
}

func (w *world) named(name string) *download {
	return w.peers[slices.IndexFunc(w.peers, func(d *download) bool { return d.Peer == name })]
}

func (w *world) report(d *download) {
	advice := w.wave.Advise(w.now, d.Report)
	d.Ticket = advice.Ticket
	d.reportAt = w.now.Add(advice.Next)
	switch {
	case d.State == wave.Complete || advice.Wait:
	case advice.Lease:
		d.State = wave.Leading
		d.Parent = ""
	default:
		d.State = wave.Following
		d.Parent = advice.Parent
	}
}

func (w *world) serves(parent, child *download) bool {
	return !parent.dead && (parent.State == wave.Complete || wave.MayServe(parent.Ticket, parent.State == wave.Leading, child.Ticket))
}

func (w *world) active() []*download {
	return slices.DeleteFunc(slices.Clone(w.peers), func(d *download) bool { return d.dead || d.State == wave.Complete })
}

func (w *world) run(t *testing.T, limit time.Duration) {
	t.Helper()
	for end := w.now.Add(limit); w.now.Before(end) && len(w.active()) > 0; w.now = w.now.Add(step) {
		children := map[string][]int64{}
		for _, d := range w.active() {
			if d.State == wave.Following && !w.serves(w.named(d.Parent), d) {
				d.State = wave.Seeking
				d.reportAt = w.now
				if w.named(d.Parent).dead {
					d.Avoid = append(d.Avoid, d.Parent)
				}
			}
			if !w.now.Before(d.reportAt) {
				w.report(d)
			}
			children[d.Parent] = append(children[d.Parent], d.link)
		}
		for _, d := range w.active() {
			w.transfer(d, children)
		}
		w.requireNoCycle(t)
	}
}

// fairShare is the most that one child gets, when what slower ones cannot use goes to the rest.
func fairShare(link int64, children []int64) int64 {
	slices.Sort(children)
	for len(children) > 1 && children[0] < link/int64(len(children)) {
		link -= children[0]
		children = children[1:]
	}
	return link / int64(len(children))
}

func (w *world) transfer(d *download, children map[string][]int64) {
	perStep := func(rate int64) int64 { return rate / int64(time.Second/step) }
	if d.State == wave.Leading {
		n := min(perStep(d.link), size-d.Offset)
		d.Offset += n
		w.upstream += n
	} else if d.State == wave.Following && w.serves(w.named(d.Parent), d) {
		parent := w.named(d.Parent)
		n := max(0, min(perStep(min(d.link, fairShare(cmp.Or(parent.uplink, parent.link), children[d.Parent]))), parent.Offset-d.Offset))
		d.Offset += n
		if parent.Zone != d.Zone {
			w.crossed += n
		}
	}
	if d.Offset == size {
		d.State = wave.Complete
		d.finished = w.now.Sub(time.Unix(0, 0))
		w.report(d)
	}
}

func (w *world) requireNoCycle(t *testing.T) {
	t.Helper()
	for _, d := range w.active() {
		for hops := 0; d.State == wave.Following && w.serves(w.named(d.Parent), d); hops++ {
			d = w.named(d.Parent)
			if hops > len(w.peers) {
				require.FailNow(t, "the chain has a cycle")
			}
		}
	}
}

// slowest is in units of one download's time.
func (w *world) slowest(t *testing.T, except *download) float64 {
	t.Helper()
	w.run(t, 5*time.Minute)
	require.Empty(t, w.active())
	var slowest time.Duration
	for _, d := range w.peers {
		if d != except {
			slowest = max(slowest, d.finished)
		}
	}
	return slowest.Seconds() / (size / link)
}

func TestARolloutTakesOneDownloadAndEntersEachZoneOnce(t *testing.T) {
	for _, warm := range []bool{false, true} {
		w := newWorld()
		if warm {
			w.holder("a")
		}
		for i := range 30 {
			w.join(string(rune('a' + i%3)))
		}
		assert.Less(t, w.slowest(t, nil), 1.1)
		assert.InDelta(t, map[bool]int64{false: size}[warm], w.upstream, size/200)
		assert.Less(t, w.crossed, int64(2.1*size))
	}
}

func TestASlowPeerIsMovedOutOfTheWay(t *testing.T) {
	for position := range 8 {
		w := newWorld()
		if position < 4 { // else it is cold, and the first holds the lease
			w.holder("a")
		}
		for range 7 {
			w.join("a")
		}
		slow := w.peers[len(w.peers)-7+position%4]
		slow.link /= 10
		assert.Less(t, w.slowest(t, slow), 1.25, "at position %d", position)
	}
}

func TestASlowLeaseHolderIsReplacedThoughItsChildJoinedLate(t *testing.T) {
	w := newWorld()
	slow := w.join("a")
	slow.link /= 10
	w.run(t, 1500*time.Millisecond)
	for range 7 {
		w.join("a")
	}
	assert.Less(t, w.slowest(t, slow), 1.4)
	assert.InDelta(t, size, w.upstream, size/20)
}

func TestALeaseHolderThatCannotUploadIsReplaced(t *testing.T) {
	w := newWorld()
	choked := w.join("a")
	choked.link = link / 4
	choked.uplink = link / 40
	w.run(t, 4*time.Second)
	for range 7 {
		w.join("a")
	}
	assert.Less(t, w.slowest(t, choked), 2.0)
}

func TestAParentThatHasJustSentTheBlobIsNotPreferred(t *testing.T) {
	for pause, want := range map[time.Duration]string{time.Second: "b", time.Minute / 2: "holder"} {
		var w wave.Wave
		now := time.Unix(1, 0)
		a := wave.Report{Peer: "a", Size: size, Hints: []wave.Holder{{Peer: "holder"}}}
		a.Ticket = w.Advise(now, a).Ticket
		a.State = wave.Complete
		a.Parent = "holder"
		w.Advise(now, a)
		now = now.Add(pause)
		require.Equal(t, "a", w.Advise(now, wave.Report{Peer: "b", Size: size}).Parent)
		assert.Equal(t, want, w.Advise(now, wave.Report{Peer: "c", Size: size}).Parent)
	}
}

func TestOnlyTheFirstToFinishNeedAnnounceIt(t *testing.T) {
	var w wave.Wave
	for i := range 2 * wave.EnoughHolders {
		advice := w.Advise(time.Unix(1, 0), wave.Report{Peer: fmt.Sprint("n", i), State: wave.Complete})
		assert.Equal(t, i >= wave.EnoughHolders, advice.Common)
	}
}

func TestTwoChainsFromOneHolderBecomeOne(t *testing.T) {
	for _, stray := range []int{1, 4} {
		w := newWorld()
		w.holder("a")
		for range 8 {
			w.join("a")
		}
		w.run(t, 2500*time.Millisecond)
		chain := slices.SortedFunc(slices.Values(w.active()), func(a, b *download) int { return a.Ticket.Compare(b.Ticket) })
		// As two moves that cross can leave it: neither chain ends before the other begins.
		chain[stray].Parent, chain[stray+1].Parent = "n0", chain[stray-1].Peer
		chain[6].Parent, chain[7].Parent = chain[stray].Peer, chain[5].Peer
		assert.Less(t, w.slowest(t, nil), 1.25, "with n%d astray", stray)
	}
}

func TestASlowPeerDoesNotHoldBackTheNextZone(t *testing.T) {
	w := newWorld()
	for i := range 9 {
		w.join(string(rune('a' + i/3)))
	}
	slow := w.peers[1]
	slow.link /= 10
	assert.Less(t, w.slowest(t, slow), 1.4)
}

func TestANewCoordinatorWaitsForTheLeaseHolder(t *testing.T) {
	w := newWorld()
	for range 4 {
		w.join("a")
	}
	w.run(t, 2100*time.Millisecond)
	require.Equal(t, wave.Following, w.peers[2].State)
	w.peers[2].dead, w.wave = true, &wave.Wave{}
	assert.Less(t, w.slowest(t, nil), 1.1)
	assert.InDelta(t, size, w.upstream, size/200)
}

func TestAPeerThatUpstreamFailedWaitsForANewCoordinatorToHearOfOthers(t *testing.T) {
	var w wave.Wave
	now := time.Unix(1, 0)
	advice := w.Advise(now, wave.Report{Peer: "spent", Unable: true, Size: size})
	require.True(t, advice.Wait)
	w.Advise(now, wave.Report{Peer: "next", State: wave.Following, Parent: "spent", Ticket: wave.Ticket{Zone: 2}, Size: size})
	assert.Equal(t, "next", w.Advise(now, wave.Report{Peer: "spent", Unable: true, Ticket: advice.Ticket, Size: size}).Parent)
}

func TestAPassThroughPeerIsNeverAParentAndNeverHoldsTheLease(t *testing.T) {
	var w wave.Wave
	now := time.Unix(1, 0)
	advice := w.Advise(now, wave.Report{Peer: "full", Passing: true})
	assert.False(t, advice.Lease)
	assert.Empty(t, advice.Parent)
	assert.True(t, w.Advise(now, wave.Report{Peer: "keeper"}).Lease)
	assert.Equal(t, "keeper", w.Advise(now, wave.Report{Peer: "full", Passing: true}).Parent)
	assert.Equal(t, "keeper", w.Advise(now, wave.Report{Peer: "next"}).Parent)

	w.Advise(now, wave.Report{Peer: "keeper", State: wave.Abandoned})
	assert.False(t, w.Empty(now))
	assert.True(t, w.Empty(now.Add(time.Minute)))
}

func TestASmallItemSpreadsAsAShallowTree(t *testing.T) {
	var w wave.Wave
	depth := map[string]int{}
	for i := range 500 {
		name := fmt.Sprint("n", i)
		depth[name] = depth[w.Advise(time.Unix(1, 0), wave.Report{Peer: name, Size: 1000}).Parent] + 1
		require.LessOrEqual(t, depth[name], 3)
	}
}

func TestEverySurvivorFinishesWhateverDies(t *testing.T) {
	for seed := range uint64(40) {
		random, w := rand.New(rand.NewPCG(seed, 0)), newWorld()
		for range 16 {
			switch random.IntN(6) {
			case 0:
				w.wave = &wave.Wave{}
			case 1:
				if len(w.peers) > 0 {
					w.peers[random.IntN(len(w.peers))].dead = true
				}
			default:
				w.join(string(rune('a' + random.IntN(3)))).link /= int64(1 + random.IntN(2))
			}
			w.run(t, time.Duration(random.IntN(600))*time.Millisecond)
		}
		assert.Less(t, w.slowest(t, nil), 8.0, "seed %d", seed)
	}
}

func BenchmarkArrange5000(b *testing.B) {
	for b.Loop() {
		var w wave.Wave
		for i := range 5000 {
			w.Advise(time.Unix(1, 0), wave.Report{Peer: fmt.Sprint("n", i), Zone: string(rune('a' + i%3)), Size: size})
		}
	}
}

// FuzzReports feeds a coordinator whatever other peers might send, six bytes to a report.
func FuzzReports(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 1, 1, 0, 2, 9, 40, 0, 4, 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		var w wave.Wave
		now := time.Unix(1, 0)
		name := func(b byte) string { return fmt.Sprint("n", b%6) }
		for ; len(data) >= 6; data = data[6:] {
			now = now.Add(time.Duration(data[5]) * 10 * time.Millisecond)
			report := wave.Report{
				Peer: name(data[0]), Zone: fmt.Sprint(data[0] >> 6), State: wave.State(data[1] % 6), Passing: data[1] > 240,
				Parent: name(data[2]), Offset: int64(data[4]) << 20, Size: size,
				Ticket: wave.Ticket{Zone: uint32(data[3] % 3), Start: int64(data[3]), Peer: name(data[0])},
				Avoid:  []string{name(data[2] >> 4)}, Hints: []wave.Holder{{Peer: name(data[4])}}[:data[4]>>7],
			}
			advice := w.Advise(now, report)
			if report.State == wave.Seeking {
				require.NotEqual(t, report.Peer, advice.Parent)
				require.NotContains(t, report.Avoid, advice.Parent)
				require.False(t, advice.Lease && (report.Passing || advice.Parent != ""))
			}
		}
	})
}
