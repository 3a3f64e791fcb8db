package schedule

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

func TestABusyHolderIsWaitedForRatherThanUpstream(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": {refusal: ErrBusy}, "b": {refusal: ErrBusy}}, "a", "b")
	w.begin(mib)
	w.runFor(busyPatience / 2)
	assert.LessOrEqual(t, w.hosts["a"].requests, int(busyPatience/2/busyDelay)+1)
	w.hosts["b"].refusal = nil
	assert.Less(t, w.finish(), 2*busyDelay)
	assert.Zero(t, w.hosts[Upstream].requests)
}

func TestABusyHolderIsLeftAtOnceForAnotherAndInTheEndForUpstream(t *testing.T) {
	for want, holders := range map[time.Duration][]string{0: {"a", "b"}, busyPatience: {"a"}} {
		w := newWorld(t, map[string]*host{Upstream: {}, "a": {refusal: ErrBusy}, "b": {}}, holders...)
		w.begin(mib)
		assert.InDelta(t, want, w.finish(), float64(busyDelay))
		assert.NoError(t, w.failure)
	}
}

func TestAQuietDownloadReportsOnlyAtTheAdvisedIntervalAndNotItsCompletion(t *testing.T) {
	w := newWorld(t, map[string]*host{"a": {rate: mib}}, "a")
	w.begin(8 * mib)
	actions, _ := w.download.Step(w.now)
	seeking, isReport := actions[0].(Report)
	require.True(t, isReport)
	w.download.Advised(w.now, seeking.ID, wave.Advice{Parent: "a", Quiet: true, Next: 2 * time.Second}, nil)
	w.runFor(1900 * time.Millisecond)
	assert.Empty(t, w.reports)
	assert.False(t, w.download.ReportsCompletion())
	w.runFor(200 * time.Millisecond)
	assert.Len(t, w.reports, 1)
	assert.True(t, w.download.ReportsCompletion(), "this coordinator has not asked for quiet")
}

func TestASilentParentThatIsTooBusyToAnswerIsLeftOnlyInTheEnd(t *testing.T) {
	w := newWorld(t, map[string]*host{Upstream: {}, "a": {silent: true, progressErr: ErrBusy}}, "a")
	w.begin(mib)
	assert.InDelta(t, busyPatience, w.finish(), float64(2*askAfter))
}
