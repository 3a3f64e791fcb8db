package download_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

const slowLink, fastLink = mib, 5 * mib

func metered(o *nodetest.Options)       { o.MeteredUpstream = true }
func withoutRanges(o *nodetest.Options) { o.Capabilities &^= capability.Ranges }

func TestSlowHoldersDoNotMakeARolloutSlowerThanGoingDirect(t *testing.T) {
	for name, test := range map[string]struct {
		pullers int
		grace   time.Duration
	}{
		"one peer": {1, time.Second},
		// Each begins with a holder of its own, and follows the one that uses upstream once that has proved faster.
		"three peers": {3, 1500 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{10 * mib}, func(t *testing.T, s *scene) {
				s.addHolders(3, slowLink)
				assert.Less(t, s.pull(s.add(test.pullers, fastLink)...), s.timeFor(fastLink)*11/10+test.grace)
				assert.LessOrEqual(t, s.copies(), 1.0)
			})
		})
	}
}

// The coordinator would move the head of so slow a chain to its end, to see whether its link is the cause.
func TestTheHeadOfAChainKeepsTheSourcesThatItHasAdded(t *testing.T) {
	run(t, []int64{10 * mib}, func(t *testing.T, s *scene) {
		const rate = 512 * kib
		s.addHolders(1, rate)
		assert.Less(t, s.pull(s.add(3, fastLink)...), s.timeFor(rate)/4)
		assert.LessOrEqual(t, s.copies(), 1.0)
	})
}

func TestSlowHoldersAreReadSideBySide(t *testing.T) {
	const holders = 3
	for name, addPuller := range map[string]func(*scene) []*nodetest.Peer{
		"upstream is down": func(s *scene) []*nodetest.Peer {
			s.addHolders(holders, slowLink)
			s.Upstream.Fail(testregistry.Down)
			return s.add(1, fastLink)
		},
		"upstream is metered": func(s *scene) []*nodetest.Peer {
			s.addHolders(holders, slowLink)
			return s.add(1, fastLink, metered)
		},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{12 * mib}, func(t *testing.T, s *scene) {
				assert.Less(t, s.pull(addPuller(s)...), s.timeFor(holders*slowLink)*13/10)
				assert.Zero(t, s.copies())
			})
		})
	}
}

// Such a holder sends the rest of the blob, so each piece wastes what is on its way when the connection is closed.
func TestHoldersThatDoNotServeRangesAreReadSideBySide(t *testing.T) {
	run(t, []int64{6 * mib}, func(t *testing.T, s *scene) {
		s.addHolders(3, slowLink, withoutRanges)
		assert.Less(t, s.pull(s.add(1, fastLink, metered)...), s.timeFor(slowLink)*2/3)
		assert.Zero(t, s.copies())
	})
}

func TestAWarmRolloutOnHealthyLinksSparesUpstream(t *testing.T) {
	run(t, []int64{8 * mib}, func(t *testing.T, s *scene) {
		const bandwidth = 2 * mib
		s.addHolders(2, bandwidth)
		assert.Less(t, s.pull(s.add(4, bandwidth)...), s.timeFor(bandwidth)*12/10)
		assert.LessOrEqual(t, s.copies(), 0.1)
	})
}

func TestAColdRolloutTakesOneCopyAndTheTimeOfOneDownload(t *testing.T) {
	run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
		const bandwidth = 2 * mib
		s.add(2, bandwidth)
		s.add(2, bandwidth, withoutRanges)
		assert.Less(t, s.pull(s.Peers...), s.timeFor(bandwidth)+time.Second)
		assert.InDelta(t, 1, s.copies(), 0.01)
		s.awaitStored(s.Peers...)
	})
}
