package download_test

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

func TestParallelRangesOfAColdLayerTakeOneCopy(t *testing.T) {
	for name, peers := range map[string]int{"on one peer": 1, "on three peers": 3} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{8 * mib}, func(t *testing.T, s *scene) {
				const bandwidth, parts = 2 * mib, 4
				var began time.Time
				var reads sync.WaitGroup
				for _, p := range s.add(peers, bandwidth) {
					client := s.runtime(p)
					began = time.Now()
					for part := range int64(parts) {
						reads.Go(func() { s.assertRange(client, part*s.layer.Size/parts, (part+1)*s.layer.Size/parts) })
					}
				}
				reads.Wait()
				assert.Less(t, time.Since(began), s.timeFor(bandwidth)*3/2)
				s.awaitStored(s.Peers...)
				assert.LessOrEqual(t, s.copies(), 1.1)
			})
		})
	}
}

func TestTheEndOfAColdLayerComesAtOnce(t *testing.T) {
	for name, test := range map[string]struct {
		parents []func(*nodetest.Options)
	}{
		"from upstream":                     {},
		"through a chain":                   {parents: []func(*nodetest.Options){nodetest.Replicas(1), nodetest.Replicas(1)}},
		"past a parent that has no ranges":  {parents: []func(*nodetest.Options){withoutRanges}},
		"past a grandparent that has none":  {parents: []func(*nodetest.Options){withoutRanges, nodetest.Replicas(1)}},
		"past a parent that can only relay": {parents: []func(*nodetest.Options){nodetest.MaxSize(tinyCache)}},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
				const rate = mib
				for _, adjust := range test.parents {
					s.add(1, 0, adjust)
				}
				last := s.add(1, 0)[0]
				s.Upstream.SetRate(rate)
				waits := s.startChain(s.Peers[:len(test.parents)]...)
				began := time.Now()
				client := s.runtime(last)
				s.assertRange(client, s.layer.Size-50*kib, s.layer.Size)
				assert.Less(t, time.Since(began), 2*time.Second)
				for _, wait := range waits {
					assert.Less(t, wait(), s.timeFor(rate)*11/10)
				}
				s.awaitStored(last)
				assert.LessOrEqual(t, s.copies(), 1.1)
			})
		})
	}
}

func TestTheEndOfALayerThatDoesNotFitComesAtOnce(t *testing.T) {
	for name, size := range map[string]int64{"within the window": window / 2, "past the window": window + mib} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{size}, func(t *testing.T, s *scene) {
				client := s.runtime(s.add(1, 512*kib, nodetest.MaxSize(tinyCache))[0])
				began := time.Now()
				s.assertRange(client, s.layer.Size-50*kib, s.layer.Size)
				assert.Less(t, time.Since(began), 2*time.Second)
				time.Sleep(5 * time.Second)
				assert.Less(t, s.copies(), 0.2)
			})
		})
	}
}
