package sim_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/sim"
	"github.com/kuik-mesh/kuik-mesh/sim/report"
	"github.com/kuik-mesh/kuik-mesh/sim/scenario"
)

func parse(t testing.TB, text string) *scenario.Scenario {
	t.Helper()
	s, err := scenario.Parse("test", strings.NewReader(text))
	require.NoError(t, err)
	return s
}

func runWith(t testing.TB, text string, o sim.Options) *sim.Result {
	t.Helper()
	r, err := sim.Run(t.Context(), parse(t, text), o)
	require.NoError(t, err)
	return r
}

func run(t testing.TB, text string, seed uint64) *sim.Result {
	t.Helper()
	return runWith(t, text, sim.Options{Seed: seed})
}

func example(t testing.TB, name string) string {
	text, err := scenario.Example(name)
	require.NoError(t, err)
	return text
}

// small has links that carry 100 MB a second, and an image of 100 MB.
func small(settings string, events ...string) string {
	return `
zones: [{name: a, nodes: 4, link: 100MB/s}, {name: b, nodes: 4, link: 100MB/s}, {name: c, nodes: 4, link: 100MB/s}]
model: {efficiency: 100%}
images: [{name: app, layers: [80MB, 20MB]}]
` + settings + "\nevents: [" + strings.Join(events, ", ") + "]"
}

func TestTheExamplesGiveTheirGoldenOutput(t *testing.T) {
	for _, name := range scenario.Examples() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := runWith(t, example(t, name), sim.Options{Seed: 1, Compare: true})
			var text strings.Builder
			require.NoError(t, report.Text(&text, r))
			golden(t, "testdata/"+name+".txt", text.String())
			assert.Zero(t, r.Pulls.Failed+r.ImagesLost)
			if name == "kraken" {
				assert.Equal(t, 2600, r.Pulls.OK)
				assert.InDelta(t, 11.5, r.Pulls.P99Seconds, 1.5)
				assert.InEpsilon(t, 3e9, r.UpstreamBytes, 0.01)
			}
		})
	}
}

func TestARunDependsOnItsSeedAndNotOnBeingWatched(t *testing.T) {
	for _, name := range []string{"zone-outage", "spot-churn"} {
		plain := run(t, example(t, name), 7)
		watched := runWith(t, example(t, name), sim.Options{Seed: 7, Trace: true, Progress: func(string, float64) {}})
		require.NotEmpty(t, watched.Trace.Spread.Frames)
		watched.Trace = nil
		assert.Equal(t, plain, watched)
		assert.NotEqual(t, plain.Pulls, run(t, example(t, name), 8).Pulls)
	}
}

func TestTheNarrowestLinkSetsTheTime(t *testing.T) {
	for zone, seconds := range map[string]float64{
		"link: 100MB/s": 2, "link: 25MB/s": 4, "link: 1GB/s, uplink: 20MB/s": 5, "link: 1GB/s, diskSpeed: 10MB/s": 10,
	} {
		r := run(t, fmt.Sprintf(`
zones: [{name: a, nodes: 10, %s}]
upstream: {link: 50MB/s}
model: {efficiency: 100%%}
images: [{name: app, layers: [100MB]}]
events: [{at: 0s, pull: app}]`, zone), 1)
		assert.InDelta(t, seconds+0.25, r.Pulls.MaxSeconds, 0.25, zone)
	}
}

func TestARolloutEntersEachZoneOnceAndTheAlternativesDoNot(t *testing.T) {
	r := runWith(t, small("", "{at: 0s, pull: app}"), sim.Options{Seed: 1, Compare: true})
	assert.InEpsilon(t, 100e6, r.UpstreamBytes, 0.01)
	assert.InEpsilon(t, 200e6, r.CrossZoneBytes, 0.25)
	none, central := r.Alternatives[0], r.Alternatives[1]
	assert.InEpsilon(t, 12*100e6, none.UpstreamBytes, 0.01)
	assert.InEpsilon(t, 100e6, central.UpstreamBytes, 0.01)
	assert.InEpsilon(t, 8*100e6, central.CrossZoneBytes, 0.01)
	assert.InDelta(t, 12, central.Pulls.MaxSeconds, 0.5)
}

func TestAnImageSurvivesAllButOneOfItsHolders(t *testing.T) {
	for killed, lost := range map[string]int{"2": 0, "all": 1} {
		r := run(t, small("replicas: 3", "{at: 0s, pull: app, nodes: 1}", "{at: 1m, upstream: down}",
			"{at: 61s, kill: {holdersOf: app, nodes: "+killed+"}}", "{at: 62s, pull: app}"), 1)
		assert.Equal(t, lost, r.ImagesLost)
		assert.Equal(t, lost > 0, r.Pulls.Failed > 0)
	}
}

func TestRepairWaitsForARebootButNotOnTheLastReplica(t *testing.T) {
	cached := func(events ...string) *sim.Result {
		return run(t, strings.Replace(small("", events...), "20MB]", "20MB], cached: true", 1), 1)
	}
	assert.Zero(t, cached("{at: 0s, kill: {holdersOf: app, nodes: 1}}", "{at: 90s, revive: all}").CopiesMade)
	assert.Equal(t, 1, cached("{at: 0s, kill: {holdersOf: app, nodes: 1}}", "{at: 3m, revive: all}").CopiesMade)
	assert.Equal(t, 2, cached("{at: 0s, kill: {holdersOf: app, nodes: 2}}", "{at: 90s, revive: all}").CopiesMade)

	back := cached("{at: 0s, kill: {holdersOf: app}}", "{at: 1m, revive: all}")
	assert.Equal(t, []int{0, 1}, []int{back.ImagesLost, back.ImagesEverWithoutCopy})
	assert.Equal(t, 1, cached("{at: 0s, kill: {holdersOf: app}}", "{at: 1m, revive: {nodes: all, wiped: true}}").ImagesLost)
}

func TestAPartitionedZoneServesItselfOnlyFromItsOwnReplica(t *testing.T) {
	for replicas, failed := range map[string]int{"3": 0, "1": 4} {
		r := run(t, strings.Replace(small("replicas: "+replicas, "{at: 30s, partition: {zone: c, offline: true}}",
			"{at: 1m, pull: app, zone: c}", "{at: 5m, heal: all}"),
			"20MB]", "20MB], holders: [a-1]", 1), 1)
		assert.Equal(t, failed, r.Pulls.Failed, replicas)
		assert.Equal(t, 4-failed, r.Pulls.OK, replicas)
	}
}

func TestRollingPullsKeepTheirPace(t *testing.T) {
	assert.InDelta(t, 111, run(t, small("replicas: 1", "{at: 0s, pull: app, over: 2m}"), 1).Rollouts[0].Seconds, 1.5)
	assert.InDelta(t, 4*1.1, run(t, small("replicas: 1", "{at: 0s, pull: app, batch: 3}"), 1).Rollouts[0].Seconds, 1)
}

func TestAnUnresponsiveUpstreamIsWaitedForOnlyOnce(t *testing.T) {
	again := func(at string) string { return "{at: " + at + ", pull: app, node: a-1, again: true}" }
	r := run(t, small("", again("0s"), "{at: 1m, upstream: silent}", again("2m"), again("3m")), 1)
	assert.InDelta(t, 2.1, r.Rollouts[1].Seconds, 0.1)
	assert.InDelta(t, 0.3, r.Rollouts[2].Seconds, 0.1)
}

func TestARateLimitCostsTheMeshOneManifestAndThenServesTheOlderDigest(t *testing.T) {
	r := runWith(t, small("upstream: {limit: 1/6h}", "{at: 0s, pull: app}", "{at: 1m, push: app}",
		"{at: 2m, pull: app}", "{at: 7h, pull: app}"),
		sim.Options{Seed: 1, Compare: true})
	assert.Equal(t, []int{36, 0, 12, 2}, []int{r.Pulls.OK, r.Pulls.Failed, r.Pulls.Stale, r.UpstreamManifests})
	assert.InEpsilon(t, 120e6, r.UpstreamBytes, 0.01, "the new version has one new layer")
	assert.Equal(t, 34, r.Alternatives[0].Pulls.RateLimited)
}

func TestFullCachesKeepWhatIsPinnedAndStreamWhatDoesNotFit(t *testing.T) {
	r := run(t, `
zones: [{name: a, nodes: 2, disk: 250MB}]
replicas: 2
images:
  - {name: pinned, layers: [100MB], pinned: true, cached: true}
  - {name: app, count: 3, layers: [100MB]}
  - {name: huge, layers: [1GB]}
events: [{at: 1m, pull: app-1}, {at: 2m, pull: app-2}, {at: 3m, pull: app-3}, {at: 4m, pull: huge}]`, 1)
	var replicas []int
	for _, image := range r.Images {
		replicas = append(replicas, image.Copies)
	}
	assert.Equal(t, []int{2, 0, 0, 2, 0}, replicas)
	assert.Equal(t, []int{8, 2, 4}, []int{r.Pulls.OK, r.LayersStreamed, r.CopiesEvicted})
	assert.True(t, r.Settled)
}

func TestNodesWithoutRoomRelayOneCopyUnlessTheyLagPastTheWindow(t *testing.T) {
	for name, c := range map[string]struct {
		link, at string
		copies   float64
	}{
		"together": {"10MB/s", "0s", 1},
		"slow":     {"2MB/s", "100ms", 1.9},
		"late":     {"10MB/s", "3s", 2},
	} {
		r := run(t, fmt.Sprintf(`
zones: [{name: a, nodes: 7, link: 10MB/s, disk: 50MB, pool: first}, {name: a, nodes: 1, link: %s, disk: 50MB, pool: last}]
images: [{name: app, layers: [100MB]}]
events: [{at: 0s, pull: app, pool: first}, {at: %s, pull: app, pool: last}]`, c.link, c.at), 1)
		assert.Equal(t, []int{8, 8}, []int{r.Pulls.OK, r.LayersStreamed}, name)
		assert.InDelta(t, c.copies, float64(r.UpstreamBytes)/100e6, 0.1, name)
	}
}

func TestLargerNodesTakeMoreImages(t *testing.T) {
	r := run(t, `
zones: [{name: a, nodes: 3, disk: 100GB}, {name: a, nodes: 1, disk: 700GB, pool: large}]
replicas: 1
images: [{name: app, count: 500, layers: [1MB], cached: true}]
events: [{at: 1s, kill: {pool: large}}]`, 1)
	assert.InDelta(t, 350, r.ImagesLost, 35)
}

func TestARunCanBeCutShortOrCancelled(t *testing.T) {
	r := run(t, small("until: 500ms", "{at: 0s, pull: app}"), 1)
	assert.Equal(t, 12, r.Pulls.Unfinished)
	assert.False(t, r.Settled)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := sim.Run(ctx, parse(t, example(t, "kraken")), sim.Options{})
	assert.ErrorIs(t, err, context.Canceled)
}

func TestASweepRecommendsTheSmallestFactorThatSurvives(t *testing.T) {
	s := parse(t, strings.Replace(small("", "{at: 0s, upstream: down}",
		"{at: 1s, kill: {holdersOf: app, nodes: 2}}", "{at: 1m, pull: app, nodes: 1}"),
		"20MB]", "20MB], cached: true", 1))
	sweep := sim.Sweep{Replicas: []int{2, 3, 4}, Nodes: []int{6, 12}, FirstSeed: 5, Seeds: 29, Target: 0.9, Confidence: 0.95}
	require.Equal(t, sweep.Seeds, sim.SeedsNeeded(0.9, 0.95))
	r, err := sweep.Run(t.Context(), s)
	require.NoError(t, err)
	for i, nodes := range sweep.Nodes {
		assert.Equal(t, []int{nodes, 3}, []int{r.Recommendations[i].Nodes, r.Recommendations[i].Replicas})
		assert.InDelta(t, 0.9529, r.Recommendations[i].Confidence, 1e-4) // 1 - 0.9^29
	}
	assert.Equal(t, uint64(5), *r.Rows[0].FailingSeed)
	assert.InDelta(t, 0.9019, r.Rows[1].SurvivalAtLeast, 1e-4) // 0.05^(1/29)

	sweep.Seeds = 5
	r, err = sweep.Run(t.Context(), s)
	require.NoError(t, err)
	var text strings.Builder
	require.NoError(t, report.Sweep(&text, r))
	assert.Contains(t, text.String(), "give --seeds 29 or more")
}

func BenchmarkFiveThousandNodesLoseAZone(b *testing.B) {
	for b.Loop() {
		r := run(b, example(b, "five-thousand"), 1)
		require.Zero(b, r.Pulls.Failed+r.ImagesLost)
		b.ReportMetric(float64(r.BusiestCoordinator.PeakReportsPerSecond), "peak-reports/s")
	}
}
