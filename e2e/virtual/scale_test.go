//go:build e2e && !race

package virtual

import (
	"cmp"
	"log/slog"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	// maxUpstreamCopies is how many times upstream may send an image.
	maxUpstreamCopies = 1.05
	// budgetSize is the size of the usual run, for which the events have budgets.
	budgetSize = 100

	// The collector has to scan every peer's goroutines, so it runs rarely while there is memory.
	gcPercent   = 300
	memoryLimit = 14 << 30
)

func TestScaleInVirtualTime(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(gcPercent))
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(memoryLimit))
	sizes := chosenSizes(t)
	bySize := make([][]result, len(sizes))
	// The largest size runs first, so that a lack of memory shows at once.
	for at, size := range slices.Backward(sizes) {
		t.Run(strconv.Itoa(size), func(t *testing.T) { runEvents(t, size, &bySize[at]) })
	}
	results := slices.Concat(bySize...)
	var byEvent []result
	for _, e := range events() {
		ofEvent := slices.DeleteFunc(slices.Clone(results), func(r result) bool { return r.event != e.name })
		byEvent = append(byEvent, ofEvent...)
		for at := 1; at < len(ofEvent); at++ {
			for _, excess := range excessGrowth(ofEvent[0], ofEvent[at], e.perNode) {
				t.Error(excess)
			}
		}
	}
	t.Logf("the busiest peer's costs, and in brackets the mean:\n%s", table(byEvent))
}

// runEvents takes a new cluster through the chosen events. It adds to results as it goes, since a failure may end it.
func runEvents(t *testing.T, size int, results *[]result) {
	chosen, err := regexp.Compile(os.Getenv("KUIK_SCALE_EVENTS"))
	require.NoError(t, err)
	log := chosenLog(t)
	synctest.Test(t, func(t *testing.T) {
		c := newCluster(t, size, log)
		for _, e := range events() {
			if len(*results) > 0 && !chosen.MatchString(e.name) {
				continue
			}
			r := c.measure(e)
			*results = append(*results, r)
			t.Logf("after %s of CPU\n%s\ncalls: %s", cpuTime().Round(time.Second), table([]result{r}), r.frequentCalls())
			checkResult(t, e, r)
		}
	})
}

func checkResult(t *testing.T, e event, r result) {
	t.Helper()
	failures := r.pulls.failures
	assert.Empty(t, failures[:min(len(failures), 3)], "%s: %d of %d pulls failed", e.name, len(failures), r.pulls.count)
	assert.GreaterOrEqual(t, r.replicas, e.replicas, "%s: an image has too few replicas", e.name)
	assert.LessOrEqual(t, float64(r.upstreamBytes), maxUpstreamCopies*float64(r.pushedBytes), "%s: upstream sent too many bytes", e.name)
	if r.size == budgetSize {
		for kind := range measures {
			assert.LessOrEqual(t, r.busiest[kind], e.budget[kind], "%s: the busiest peer's %s are over budget", e.name, kind)
		}
	}
}

func chosenSizes(t *testing.T) []int {
	usual := strconv.Itoa(budgetSize)
	if os.Getenv("KUIK_SCALE") == "full" {
		usual = "250,500,1000"
	}
	var sizes []int
	for text := range strings.SplitSeq(cmp.Or(os.Getenv("KUIK_SCALE_PEERS"), usual), ",") {
		size, err := strconv.Atoi(text)
		require.NoError(t, err, "KUIK_SCALE_PEERS must be numbers with commas between them")
		require.GreaterOrEqual(t, size, 15, "KUIK_SCALE_PEERS: a fifth of each zone must be at least one peer")
		sizes = append(sizes, size)
	}
	slices.Sort(sizes)
	return slices.Compact(sizes)
}

func chosenLog(t *testing.T) *slog.Logger {
	name := os.Getenv("KUIK_SCALE_LOG")
	if name == "" {
		return slog.New(slog.DiscardHandler)
	}
	var level slog.Level
	require.NoError(t, level.UnmarshalText([]byte(name)), "KUIK_SCALE_LOG")
	return slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{Level: level}))
}

// cpuTime is what the process has used so far. The clock of a bubble cannot tell how long a run takes.
func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for wrong arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
