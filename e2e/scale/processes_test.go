//go:build e2e

package scale

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/p2p/membertest"
)

const (
	// All processes share the machine's cores, where each would have a node's, and a peer that gets too little of them is declared dead.
	// So they pull a few at a time, and each start waits for what its news costs the running peers.
	pullsAtOnce       = 4
	startDelayPerPeer = 7 * time.Millisecond
	// oneIn says how many peers are killed.
	oneIn = 10
)

// TestScaleProcesses rolls an image out to a mesh of real processes with the default timeouts, each in a network namespace.
// It then kills upstream and a tenth of the peers. Without a pause, every survivor pulls an image that it may not have.
func TestScaleProcesses(t *testing.T) {
	size := setting(t, "KUIK_SCALE_PROCESSES", bySize(10, 200))
	network, err := netlab.NewRouted()
	require.NoError(t, err)
	t.Cleanup(network.Close)
	hosts, err := network.AddMany(size+1, 0)
	require.NoError(t, err)
	upstream, err := origin.Start(hosts[size])
	require.NoError(t, err)
	closeUpstream := sync.OnceFunc(upstream.Close)
	defer closeUpstream()
	_, env := chartMemory(t)
	env = append(env, "GOMAXPROCS=1") // an idle thread spins for a while, which takes time from the other processes
	m := mesh.Prepare(t, mesh.Config{Binary: peerBinary, Hosts: hosts[:size], Zones: zones, PlainHTTP: []string{upstream.Address()}, Env: env})

	start := time.Now()
	for running, peer := range m.Peers {
		membertest.Pause(t.Context(), time.Duration(running)*startDelayPerPeer)
		require.NoError(t, peer.Start(t.Context()))
	}
	awaitMesh(t, m.Peers)
	t.Logf("%d peers knew each other after %.0f s", size, time.Since(start).Seconds())

	rare := upstream.PushNew("rare", "v1", 1<<20, 200<<10)
	pullOnAll(t, m.Peers[size-1:], upstream, rare)
	holders, err := m.Peers[0].AwaitHolders(t.Context(), time.Minute, rare.Digest, replicas)
	require.NoError(t, err)

	upstream.ResetCounts()
	common := upstream.PushNew("common", "v1", bySize[int64](1<<20, 4<<20), 1<<20, 100<<10)
	measureAll(t, "rollout", m.Peers, func() { pullOnAll(t, m.Peers, upstream, common) })
	var oneCopy int64
	for _, blob := range common.Blobs {
		oneCopy += blob.Size
	}
	counts := upstream.Counts()
	copies := float64(counts.BlobBytes) / float64(oneCopy)
	t.Logf("upstream sent %.2f copies, and answered %d requests for manifests", copies, counts.ManifestHeads+counts.ManifestGets)
	assert.GreaterOrEqual(t, copies, 1.0)
	if isFull() {
		assert.LessOrEqual(t, copies, 1.05, "copies from upstream")
	}

	membertest.Pause(t.Context(), bySize(0, 20*time.Second)) // the new replicas are announced, and idle connections closed
	idle := time.Duration(setting(t, "KUIK_SCALE_IDLE", bySize(1, 30))) * time.Second
	measureAll(t, "idle", m.Peers, func() { membertest.Pause(t.Context(), idle) })

	victims := chooseVictims(m, holders)
	closeUpstream()
	for _, peer := range victims {
		peer.Kill()
	}
	survivors := m.Except(victims...)
	measureAll(t, "outage", survivors, func() {
		pullOnAll(t, survivors, upstream, rare)
		pullOnAll(t, survivors, upstream, common)
	})
	if isFull() {
		awaitMesh(t, survivors)
	}
}

// chooseVictims returns one holder of an image, and peers that do not hold it.
func chooseVictims(m *mesh.Mesh, holders []string) []*mesh.Peer {
	others := m.Except(m.Named(holders...)...)
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	return slices.Concat(m.Named(holders[0]), others)[:max(1, len(m.Peers)/oneIn)]
}

func forEach(peers []*mesh.Peer, atOnce int, work func(*mesh.Peer) error) error {
	var group errgroup.Group
	group.SetLimit(atOnce)
	for _, peer := range peers {
		group.Go(func() error { return work(peer) })
	}
	return group.Wait()
}

func awaitMesh(t *testing.T, peers []*mesh.Peer) {
	t.Helper()
	require.NoError(t, mesh.AwaitMembers(t.Context(), 2*time.Minute, peers))
}

// pullOnAll pulls once on each peer, with no retry.
func pullOnAll(t *testing.T, peers []*mesh.Peer, upstream *origin.Origin, image origin.Image) {
	t.Helper()
	var mu sync.Mutex
	var times []time.Duration
	assert.NoError(t, forEach(peers, setting(t, "KUIK_SCALE_AT_ONCE", pullsAtOnce), func(peer *mesh.Peer) error {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		start := time.Now()
		err := peer.Client(upstream.Address(), image.Repository).Expect(ctx, image.Tag, image.Digest)
		if err != nil {
			t.Logf("%s: %v", peer, err)
		}
		mu.Lock()
		defer mu.Unlock()
		times = append(times, time.Since(start).Round(time.Millisecond))
		return err
	}))
	slices.Sort(times)
	t.Logf("%d pulls of %s: median %v, most %v", len(times), image.Repository, times[len(times)/2], times[len(times)-1])
}

// measureAll logs what the median and the worst peer used during an event.
func measureAll(t *testing.T, name string, peers []*mesh.Peer, event func()) {
	t.Helper()
	var meters []meter
	for _, peer := range peers {
		meters = append(meters, startMeter(t, peer))
	}
	start := time.Now()
	event()
	took := time.Since(start)
	var memory, cpu, traffic []float64
	for _, meter := range meters {
		used := meter.read(t)
		assert.Less(t, used.peak, int64(memoryBudget), "peak resident memory of %s", meter.peer)
		memory = append(memory, mebibytes(used.peak))
		cpu = append(cpu, used.percentOfCore())
		traffic = append(traffic, used.kilobytesPerSecond())
	}
	t.Logf("%s, %.0f s, median and most of a peer: %.0f and %.0f MiB, %.2f%% and %.2f%% of a core, %.1f and %.1f KB/s", name, took.Seconds(),
		median(memory), slices.Max(memory), median(cpu), slices.Max(cpu), median(traffic), slices.Max(traffic))
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
