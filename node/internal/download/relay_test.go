package download_test

import (
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
)

const (
	window = 8 * mib
	// tinyCache has room for manifests and for no layer.
	tinyCache = mib
)

func TestARolloutThatDoesNotFitTakesOneCopy(t *testing.T) {
	for name, test := range map[string]struct {
		layers   []int64
		withRoom int
	}{
		"one layer that no peer can store":      {layers: []int64{window + 4*mib}},
		"several layers that no peer can store": {layers: []int64{3 * mib, 2 * mib, 2 * mib, 2 * mib}},
		"every other peer is low on disk":       {layers: []int64{window + 2*mib}, withRoom: 2},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, test.layers, func(t *testing.T, s *scene) {
				const bandwidth = 4 * mib
				full := s.add(4-test.withRoom, bandwidth, nodetest.MaxSize(tinyCache))
				s.add(test.withRoom, bandwidth)
				assert.Less(t, s.pull(s.Peers...), s.timeFor(bandwidth)*12/10)
				assert.LessOrEqual(t, s.copies(), 1.1)
				for _, p := range full {
					s.Await("no download is left", func() bool { return p.Fetcher.Downloads() == 0 })
					assert.False(t, p.Stores(s.image))
					for item := range p.Records.Image(nodetest.ID(s.image)).Items() {
						assert.True(t, item.Verified || item.IsManifest(), "the record knows that the repository has %s", item.Digest)
					}
				}
			})
		})
	}
}

func TestAPeerThatBeginsPastTheWindowFetchesForItself(t *testing.T) {
	run(t, []int64{window + 4*mib}, func(t *testing.T, s *scene) {
		const bandwidth = 4 * mib
		peers := s.add(2, bandwidth, nodetest.MaxSize(tinyCache))
		wait := s.start("v1", peers[0])
		time.Sleep(time.Second * (window + mib) / bandwidth)
		assert.Less(t, s.pull(peers[1]), s.timeFor(bandwidth)*11/10)
		assert.Less(t, wait(), s.timeFor(bandwidth)*11/10)
		assert.LessOrEqual(t, s.copies(), 2.01)
	})
}

// A frozen disk stops the node's runtime too.
func TestARelayWhoseRuntimeStopsReadingHoldsUpNobody(t *testing.T) {
	for position := range 3 {
		t.Run(fmt.Sprint("at position ", position), func(t *testing.T) {
			run(t, []int64{window + 4*mib}, func(t *testing.T, s *scene) {
				const bandwidth = 8 * mib
				var clients []*testregistry.Client
				for _, p := range s.add(3, bandwidth, nodetest.MaxSize(tinyCache)) {
					clients = append(clients, s.runtime(p))
				}
				took := make(chan time.Duration, len(clients))
				var finishStopped func()
				for i, client := range clients {
					if i == position {
						body := s.open(client)
						finishStopped = func() { s.assertLayer(body) }
					} else {
						go func() { took <- s.readTogether(client) }()
					}
					time.Sleep(50 * time.Millisecond)
				}
				assert.Less(t, max(<-took, <-took), s.timeFor(bandwidth)+maxLoss)
				assert.LessOrEqual(t, s.copies(), 1.1)
				finishStopped()
			})
		})
	}
}

func TestManyDownloadsThatNobodyDrainsTakeBoundedMemory(t *testing.T) {
	run(t, []int64{window + mib}, func(t *testing.T, s *scene) {
		const downloads = 32
		p := s.add(1, 0, nodetest.MaxSize(tinyCache))[0]
		before := heapInUse()
		for i := range downloads {
			// No download gets to the end, so any digest will do.
			blob := s.layer
			blob.Digest = digest.FromString(fmt.Sprint(i))
			image := s.Push("", testregistry.ImageOf(s.image.Manifests, blob))
			request := p.Fetcher.NewRequest(nodetest.Repository(), nil, record.Item{Digest: blob.Digest, Size: blob.Size}, registries.AnonymousOnly())
			stream, err := p.Fetcher.Open(t.Context(), request, 0, image.Size, nil)
			require.NoError(t, err)
			defer stream.Close()
		}
		time.Sleep(5 * time.Second)
		require.Equal(t, downloads, p.Fetcher.Downloads())
		// The megabyte for each includes what the network and the registry buffer.
		assert.Less(t, heapInUse()-before, int64(24*mib+downloads*mib))
	})
}

func heapInUse() int64 {
	runtime.GC()
	runtime.GC() // empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
