package schedule

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

func TestConnectionsAreAddedUpToTheLimitWhileThroughputRises(t *testing.T) {
	up := &host{connectionRate: 6 * mib}
	w := newWorld(t, map[string]*host{Upstream: up})
	w.begin(128 * mib)
	assert.Less(t, w.finish(), 128*time.Second/6/6, "six times as fast as one connection")
	assert.Equal(t, 8, up.peak)
	assert.EqualValues(t, 128*mib, up.sent)
}

func TestAConnectionThatAddsNothingIsNotKeptOrTriedAgainSoon(t *testing.T) {
	up := &host{rate: 10 * mib}
	w := newWorld(t, map[string]*host{Upstream: up})
	w.begin(64 * mib)
	w.finish()
	assert.Equal(t, 2, up.peak)
	assert.LessOrEqual(t, up.requests, 5)

	up.peak = 0
	w.begin(64 * mib)
	w.finish()
	assert.Equal(t, 1, up.peak)
}

func TestSomeDownloadsAreOneRequest(t *testing.T) {
	for name, adjust := range map[string]func(*world, *Config){
		"a small blob":         func(_ *world, c *Config) { c.Size, c.Span.End = 8*mib, 8*mib },
		"in the background":    func(_ *world, c *Config) { c.Background = true },
		"in order":             func(_ *world, c *Config) { c.InOrder = true },
		"a limit of one":       func(w *world, _ *Config) { w.peer.UpstreamConnections = 1 },
		"ranges being ignored": func(w *world, _ *Config) { w.hosts[Upstream].response.IgnoresRanges = true },
	} {
		t.Run(name, func(t *testing.T) {
			up := &host{connectionRate: 2 * mib}
			w := newWorld(t, map[string]*host{Upstream: up})
			w.begin(32*mib, func(c *Config) { adjust(w, c) })
			w.finish()
			assert.Equal(t, 1, up.requests)
		})
	}
}

func TestNoConnectionIsAddedAfterARateLimit(t *testing.T) {
	up := &host{connectionRate: 4 * mib, refusal: ErrRateLimited, maxOpen: 2}
	w := newWorld(t, map[string]*host{Upstream: up})
	w.begin(64 * mib)
	assert.Less(t, w.finish(), 9*time.Second, "the two that were accepted stay")
	require.NoError(t, w.failure)

	up.peak = 0
	w.begin(64 * mib)
	w.finish()
	assert.Equal(t, 1, up.peak)
}

func slowHolders(t *testing.T) *world {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(5 * mib), "b": holder(5 * mib), "c": holder(2 * mib)}, "a", "b", "c")
	w.link = 24 * mib
	return w
}

func TestUpstreamIsAddedToSlowHolders(t *testing.T) {
	w := slowHolders(t)
	w.begin(96 * mib)
	assert.Less(t, w.finish(), 4500*time.Millisecond, "going direct takes 4 s")
}

func TestHoldersAreStripedByTheirSpeed(t *testing.T) {
	for name, adjust := range map[string]func(*world){
		"upstream is metered": func(w *world) { w.peer.MeteredUpstream = true },
		"upstream is down":    func(w *world) { w.hosts[Upstream].refusal = errRefused },
		"upstream is silent":  func(w *world) { w.hosts[Upstream].silent = true },
	} {
		t.Run(name, func(t *testing.T) {
			w := slowHolders(t)
			adjust(w)
			w.begin(96 * mib)
			assert.Less(t, w.finish(), 8800*time.Millisecond, "the holders' links allow 8 s")
			require.NoError(t, w.failure)
			assert.Zero(t, w.hosts[Upstream].sent)
		})
	}
}

func TestAFullLinkCostsUpstreamOneSmallPiece(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(0), "b": holder(0)}, "a", "b")
	w.link = 5 * mib
	for range 3 {
		w.begin(32 * mib)
		w.finish()
	}
	assert.Equal(t, 1, w.hosts[Upstream].requests)
	assert.LessOrEqual(t, w.hosts[Upstream].sent, int64(mib))
}

func TestUpstreamIsTriedAgainThoughAnotherTrialHasFailedSinceTheSlowdown(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(0), "b": holder(mib / 2)}, "a")
	w.link = 24 * mib
	w.begin(240 * mib)
	w.runFor(2 * time.Second)
	w.hosts["a"].rate = 5 * mib
	w.runFor(300 * time.Millisecond)
	w.holders = []string{"a", "b"}
	assert.Less(t, w.finish(), 11*time.Second, "going direct takes 8 s")
}

func TestAnHeirToTheLeaseAddsConnectionsOnlyIfItsRateHasChanged(t *testing.T) {
	for parentRate, adds := range map[float64]bool{6 * mib: false, 24 * mib: true} {
		w := newWorld(t, map[string]*host{Upstream: {rate: 6 * mib}, "a": {rate: parentRate}}, "a")
		w.begin(96 * mib)
		w.runFor(time.Second)
		w.holders = nil
		for id := range w.flows {
			w.end(id, errRefused)
		}
		w.finish()
		assert.Equal(t, adds, w.hosts[Upstream].peak > 1)
	}
}

func TestAGapIsAskedOfAParentWithoutItsEnd(t *testing.T) {
	w := newWorld(t, nil)
	w.begin(32*mib, func(cfg *Config) { cfg.Have = Set{{0, mib}, {4 * mib, 6 * mib}} })
	actions, _ := w.download.Step(w.now)
	seeking, isReport := actions[0].(Report)
	require.True(t, isReport)
	w.download.Advised(w.now, seeking.ID, wave.Advice{Parent: "a"}, nil)
	actions, _ = w.download.Step(w.now)
	open, isOpen := actions[len(actions)-1].(Open)
	require.True(t, isOpen)
	assert.Equal(t, Range{mib, 4 * mib}, open.Range)
	assert.False(t, open.Bounded, "the whole chain would fetch it out of order")
}

func TestASpareHolderThatIsSickDoesNotHoldUpTheEnd(t *testing.T) {
	for name, sick := range map[string]*host{"silent": {silent: true}, "trickling": holder(1 << 10)} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, map[string]*host{"a": holder(8 * mib), "b": sick}, "a", "b")
			w.peer.MeteredUpstream = true
			w.begin(32 * mib)
			assert.Less(t, w.finish(), 4500*time.Millisecond)
		})
	}
}

func TestAReaderFarAheadGetsItsRangeFirst(t *testing.T) {
	for name, c := range map[string]struct {
		parent *host
		from   string
	}{
		"from upstream":                {nil, Upstream},
		"through its parent":           {&host{connectionRate: mib / 2, response: Response{Ranges: true}}, "a"},
		"past a parent without ranges": {&host{connectionRate: mib / 2}, Upstream},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, map[string]*host{Upstream: {connectionRate: mib / 2}})
			if c.parent != nil {
				w.hosts["a"], w.holders = c.parent, []string{"a"}
			}
			const size = 12 * mib
			w.begin(size)
			w.wait(Range{size - 1024, size})
			took := w.runUntil(func() bool { return w.download.have.EndOfRun(size-1024) == size })
			assert.Less(t, took, time.Second)
			assert.GreaterOrEqual(t, w.hosts[c.from].sent, int64(ChunkSize))
			w.finish()
			assert.EqualValues(t, size, w.download.received, "no byte came twice")
		})
	}
}

func TestAStalledLeaseHolderLosesItsChild(t *testing.T) {
	parent := &host{silent: true, progress: Progress{Found: true, Waiting: 1}}
	w := newWorld(t, map[string]*host{Upstream: {rate: 4 * mib}, "a": parent}, "a")
	w.begin(8 * mib)
	assert.Less(t, w.finish(), 2*time.Second+2*time.Second)
	takeover := slices.IndexFunc(w.reports, func(r wave.Report) bool { return r.ParentStalled })
	require.GreaterOrEqual(t, takeover, 0)
	assert.Equal(t, []string{"a"}, w.reports[takeover].Avoid)
	assert.Empty(t, w.reports[takeover+1].Avoid, "it may follow that peer again")
}

func TestAParentIsKeptWhenUpstreamIsStalledForEverybody(t *testing.T) {
	parent := &host{rate: 4 * mib, silent: true, progress: Progress{Found: true, Waiting: 1}}
	up := &host{rate: 4 * mib, silent: true}
	w := newWorld(t, map[string]*host{Upstream: up, "a": parent}, "a")
	w.begin(8 * mib)
	w.runFor(10 * time.Second)
	assert.Equal(t, 2, w.download.Waiting())
	up.silent = false
	w.runFor(100 * time.Millisecond)
	parent.silent = false
	w.finish()
	assert.Equal(t, 1, up.requests)
	assert.LessOrEqual(t, up.sent, int64(hedgeBytes))
}

func TestOnlyTheFirstChildOfAStalledChainTriesUpstreamAtOnce(t *testing.T) {
	for waiting, after := range map[int]time.Duration{0: time.Minute, 1: 1500 * time.Millisecond, 2: 4500 * time.Millisecond} {
		up := &host{silent: true}
		w := newWorld(t, map[string]*host{Upstream: up, "a": {silent: true, progress: Progress{Found: true, Waiting: waiting}}}, "a")
		w.begin(8 * mib)
		took := w.runUntil(func() bool { return up.requests > 0 })
		assert.InDelta(t, after, took, float64(askAfter+2*tick))
	}
}

func TestAParentThatDoesNotSendIsLeft(t *testing.T) {
	for name, c := range map[string]struct {
		parent *host
		within time.Duration
	}{
		"it refuses":           {&host{refusal: errRefused}, 100 * time.Millisecond},
		"it has lost the blob": {&host{silent: true}, 500 * time.Millisecond},
		"it withholds bytes":   {&host{silent: true, progress: Progress{Found: true, Available: mib}}, 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, map[string]*host{"a": c.parent, "b": holder(0)}, "a", "b")
			w.begin(mib)
			assert.Less(t, w.finish(), c.within)
			assert.EqualValues(t, mib, w.hosts["b"].sent)
		})
	}
}

func TestTheMeshIsSearchedBeforeUpstreamMayFailADownload(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {refusal: errRefused}, "a": holder(0)})
	w.begin(mib)
	w.finish()
	require.ErrorIs(t, w.failure, errRefused)

	w.failure, w.found = nil, []string{"a"}
	w.begin(mib)
	w.finish()
	require.NoError(t, w.failure)
}

func TestABlockedPeerGoesUpstreamFirst(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(0)}, "a")
	w.peer.Blocked = true
	w.begin(mib)
	w.finish()
	assert.Zero(t, w.hosts["a"].requests)
}

func TestAPassThroughReportsOnlyToFindASource(t *testing.T) {
	w := newWorld(t, map[string]*host{"a": holder(mib)}, "a")
	w.begin(8*mib, func(c *Config) { c.Span, c.PassThrough, c.InOrder = Range{2 * mib, 4 * mib}, true, true })
	w.finish()
	assert.Equal(t, []wave.Report{{Offset: 2 * mib, Size: 8 * mib, Passing: true}}, w.reports)
	assert.EqualValues(t, 2*mib, w.hosts["a"].sent)
}

func TestEveryByteArrivesWhateverHappensToTheSources(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		rate := func() float64 { return float64(1+random.IntN(16)) * mib }
		w := newWorld(t, map[string]*host{Upstream: {connectionRate: rate()}}, []string{"a", "b", "c"}[:random.IntN(4)]...)
		for _, name := range w.holders {
			w.hosts[name] = &host{rate: rate(), response: Response{Complete: random.IntN(2) == 0, Ranges: random.IntN(2) == 0}}
		}
		size := 1 + random.Int64N(40*mib)
		var have Set
		for range random.IntN(4) {
			start := random.Int64N(size)
			have.Add(Range{start, start + random.Int64N(2*mib)}.Aligned(size))
		}
		w.begin(size, func(c *Config) { c.Have, c.Background = have, random.IntN(4) == 0 })
		for range 10 {
			w.runFor(time.Duration(random.IntN(500)) * time.Millisecond)
			w.disturb(random, size)
		}
		w.finish()
		require.NoError(t, w.failure, "seed %d", seed)
		assert.LessOrEqual(t, w.hosts[Upstream].peak, 9, "seed %d: the limit, and one for a waiting reader", seed)
		assert.LessOrEqual(t, w.hosts[Upstream].sent, size+4*ChunkSize, "seed %d", seed)
	}
}

func (w *world) disturb(random *rand.Rand, size int64) {
	w.wake = w.now
	open := slices.Sorted(maps.Keys(w.flows))
	if len(open) == 0 {
		return
	}
	id := open[random.IntN(len(open))]
	name := w.flows[id].source
	switch choice := random.IntN(12); {
	case choice == 0:
		w.download.KeepInOrder()
	case choice == 1:
		w.download.Hurry()
	case choice < 7:
		start := random.Int64N(size)
		w.wait(Range{start, start + 1 + random.Int64N(size-start)})
	case name == Upstream:
	case choice < 10:
		w.end(id, errRefused)
	default:
		w.hosts[name].silent = true
	}
}

func TestAMeshThatGetsFasterByItselfIsNotCreditedToUpstream(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(0)}, "a")
	w.link = 4 * mib
	w.begin(64 * mib)
	w.runUntil(func() bool { return w.hosts[Upstream].requests > 0 })
	w.link = 8 * mib
	w.finish()
	assert.Equal(t, 1, w.hosts[Upstream].requests)
}

func TestUpstreamIsLeftWhenItNoLongerAddsAnything(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(4 * mib)}, "a")
	w.link = 8 * mib
	w.begin(128 * mib)
	w.runFor(2 * time.Second)
	w.link = 4 * mib
	w.finish()
	assert.InDelta(t, 10*mib, w.hosts[Upstream].sent, 5*mib)
}

func TestAFailedTrialDoesNotInterruptTheParent(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(0), "b": holder(0)}, "a", "b")
	w.link = 5 * mib
	w.begin(32 * mib)
	w.finish()
	assert.Positive(t, w.hosts["b"].requests)
	assert.Equal(t, 1, w.hosts["a"].requests)
}

func TestUpstreamIsNotAddedToAFastMesh(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(200 * mib)}, "a")
	w.begin(2048 * mib)
	w.finish()
	assert.Zero(t, w.hosts[Upstream].requests)
}

func TestABurstDuringUpstreamsTrialCostsLittle(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": holder(0)}, "a")
	w.link = 2 * mib
	w.begin(12 * mib)
	w.runUntil(func() bool { return w.hosts[Upstream].requests > 0 })
	w.link = 4 * mib
	w.runFor(measureFor)
	w.link = 2 * mib
	w.finish()
	assert.Greater(t, w.hosts[Upstream].requests, 1, "the burst was taken for a gain")
	assert.LessOrEqual(t, w.hosts[Upstream].sent, int64(3*mib/2))
}

func TestAChildWaitsLongerBeforeItTriesAMeteredUpstream(t *testing.T) {
	up := &host{silent: true}
	w := newWorld(t, map[string]*host{Upstream: up, "a": {silent: true, progress: Progress{Found: true, Waiting: 1}}}, "a")
	w.peer.MeteredUpstream = true
	w.begin(8 * mib)
	assert.InDelta(t, 4500*time.Millisecond, w.runUntil(func() bool { return up.requests > 0 }), float64(2*tick))
}

func TestADownloadIsNoLongerParallelOnceItsTrialHasFailed(t *testing.T) {
	up := &host{rate: mib / 8}
	w := newWorld(t, map[string]*host{Upstream: up})
	w.begin(32 * mib)
	w.runFor(time.Second)
	require.Equal(t, 2, w.openTo(Upstream), "the trial's piece is still on its way")
	assert.False(t, w.download.Report(wave.Leading).Parallel)
}
