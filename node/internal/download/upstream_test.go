package download_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

// parallelSize is the smallest blob that is read from upstream through several connections.
const parallelSize = 16 * mib

func TestARegistryThatLimitsEachConnectionIsReadThroughSeveral(t *testing.T) {
	run(t, []int64{22 * mib}, func(t *testing.T, s *scene) {
		const rate = 512 * kib
		peers := s.add(2, 0)
		s.Upstream.SetRate(rate)
		s.Upstream.SetQuirks(testregistry.Redirect)
		assert.Less(t, s.pull(peers...), s.timeFor(rate)/5)
		assert.LessOrEqual(t, s.copies(), 1.05)
		counts := s.Upstream.Counts()
		assert.LessOrEqual(t, counts.PeakBlobGets, 8)
		assert.Equal(t, len(s.image.Blobs), counts.Redirects, "the signed URL is reused")
		assert.Less(t, counts.Connections, 16, "connections are reused")
		s.awaitStored(peers...)
	})
}

func TestTheDownloadsOfAPeerShareItsLimitOfConnections(t *testing.T) {
	run(t, []int64{parallelSize, parallelSize}, func(t *testing.T, s *scene) {
		const rate, connections = mib, 4
		p := s.add(1, 0, func(o *nodetest.Options) { o.UpstreamConnections = connections })[0]
		s.Upstream.SetRate(rate)
		assert.Less(t, s.pull(p), s.timeFor(rate)/3)
		assert.Equal(t, connections, s.Upstream.Counts().PeakBlobGets)
		assert.LessOrEqual(t, s.copies(), 1.05)
	})
}

func TestAConnectionThatDoesNotRaiseTheThroughputIsNotKept(t *testing.T) {
	run(t, []int64{parallelSize}, func(t *testing.T, s *scene) {
		const bandwidth = 2 * mib
		p := s.add(1, bandwidth)[0]
		assert.Less(t, s.pull(p), s.timeFor(bandwidth)*21/20)
		counts := s.Upstream.Counts()
		assert.LessOrEqual(t, counts.PeakBlobGets, 2)
		assert.LessOrEqual(t, counts.Gets[s.layer.Digest], 6)
		assert.LessOrEqual(t, s.copies(), 1.01)
	})
}

func TestAfterA429NoConnectionIsAdded(t *testing.T) {
	for name, allowed := range map[string]int64{"one allowed": 1, "three allowed": 3} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{parallelSize}, func(t *testing.T, s *scene) {
				const rate = mib
				client := s.runtime(s.add(1, 0)[0])
				s.Upstream.SetRate(rate)
				s.Upstream.SetMaxBlobGets(int(allowed))
				began := time.Now()
				s.assertLayer(s.open(client))
				assert.Less(t, time.Since(began), s.timeFor(rate*allowed)*11/10+time.Second)
				assert.Equal(t, 1, s.Upstream.Counts().Throttled)
				assert.LessOrEqual(t, s.copies(), 1.05)
			})
		})
	}
}

func TestARegistryThatIgnoresRangeSendsTheLayerOnceInOneResponse(t *testing.T) {
	run(t, []int64{parallelSize}, func(t *testing.T, s *scene) {
		const rate = 2 * mib
		p := s.add(1, 0)[0]
		s.Upstream.SetQuirks(testregistry.NoRange)
		s.Upstream.SetRate(rate)
		wait := s.start("v1", p)
		time.Sleep(time.Second)
		s.assertRange(s.runtime(p), s.layer.Size-kib, s.layer.Size)
		assert.Less(t, wait(), s.timeFor(rate)*21/20)
		assert.Equal(t, 1, s.Upstream.Counts().Gets[s.layer.Digest])
	})
}

func TestAnUpstreamThatIsSlowToAnswerEverybodySendsAboutOneCopy(t *testing.T) {
	const pause = 8 * time.Second
	for name, stall := range map[string]func(*scene) (resume func()){
		"before its headers": func(s *scene) func() {
			s.Upstream.Fail(testregistry.Hang)
			return func() { s.Upstream.Fail(testregistry.Healthy) }
		},
		"before the first byte": func(s *scene) func() { return s.Upstream.Hold(s.layer.Digest, 0).Release },
		"halfway":               func(s *scene) func() { return s.Upstream.Hold(s.layer.Digest, s.layer.Size/2).Release },
	} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
				const bandwidth = 4 * mib
				var clients []*testregistry.Client
				for _, p := range s.add(5, bandwidth) {
					clients = append(clients, s.runtime(p))
				}
				time.AfterFunc(pause, stall(s))
				assert.Less(t, s.readTogether(clients...), pause+s.timeFor(bandwidth)+time.Second)
				assert.LessOrEqual(t, s.Upstream.Counts().BlobBytes, s.layer.Size+mib)
			})
		})
	}
}
