//go:build e2e && linux

package chaos

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
)

var (
	seed       = flag.Uint64("seed", 1, "chooses the faults, their victims and lengths, and the pulls")
	leastPulls = flag.Int("pulls", 500, "go on until this many pulls that had to succeed are done")
	faultCount = flag.Int("faults", 24, "inject at least this many faults")

	peerBinary string
)

const (
	peers    = 7
	replicas = 3
	clients  = 8
	diskSize = 512 << 20
	// convergenceLimit is how long the mesh may take to merge and to restore its replicas.
	convergenceLimit = 90 * time.Second
)

func TestMain(m *testing.M) { os.Exit(mesh.Main(m, &peerBinary)) }

// world is everything that the test drives, and what it knows to be true.
type world struct {
	*mesh.Mesh
	t        *testing.T
	network  *netlab.Network
	up       *origin.Origin
	upHost   *netlab.Host
	disks    map[*mesh.Peer]mesh.FreezableDisk
	direct   directPulls
	timeline timeline
	catalog  catalog
	tally    tally
	audited  map[string]time.Time // blob files found intact, with their modification times
}

// TestChaos works in rounds. A round has overlapping faults on at most replicas-1 peers and
// perhaps on upstream. The next begins when the faults are over and every image has its replicas again.
func TestChaos(t *testing.T) {
	w := newWorld(t)
	w.stock(t.Context())

	ctx, stop := context.WithCancel(t.Context())
	var load sync.WaitGroup
	defer load.Wait()
	defer stop()
	load.Go(func() { w.moveTags(ctx, rand.New(rand.NewPCG(*seed, 1))) })
	load.Go(func() { w.keepPullingDirectly(ctx) })
	for i := range uint64(clients) {
		load.Go(func() { w.keepPulling(ctx, rand.New(rand.NewPCG(*seed, 2+i))) })
	}

	started, faults := time.Now(), &dealer{rng: rand.New(rand.NewPCG(*seed, 0))}
	defer func() { t.Logf("seed %d, %v\n%s", *seed, time.Since(started).Round(time.Second), w.tally.summary()) }()
	for round := 1; w.tally.faultCount() < *faultCount || w.tally.owedPulls() < *leastPulls; round++ {
		require.Less(t, round, 100+*faultCount+*leastPulls/10, "the clients make no headway")
		w.play(ctx, round, faults.round(w.Peers))
		lifted := time.Now()
		require.NoError(t, w.converge(ctx, false), "round %d", round)
		w.tally.converged(time.Since(lifted))
		require.Less(t, w.tally.violationCount(), 50, "enough has gone wrong")
	}
	stop()
	load.Wait()
	require.NoError(t, w.converge(t.Context(), true), "at the end")
	w.pullEverythingOffline(t.Context())
}

func newWorld(t *testing.T) *world {
	w := &world{t: t, disks: map[*mesh.Peer]mesh.FreezableDisk{}, audited: map[string]time.Time{}}
	var hosts []*netlab.Host
	w.network, hosts = mesh.Hosts(t, peers+1)
	w.upHost = hosts[0]
	var err error
	w.up, err = origin.Start(w.upHost)
	require.NoError(t, err)
	t.Cleanup(w.up.Close)
	w.Mesh = mesh.Prepare(t, mesh.Config{
		Binary: peerBinary, Hosts: hosts[1:], Zones: []string{"a", "b", "c"}, PlainHTTP: []string{w.up.Address()},
		Flags: []string{"--replicas", fmt.Sprint(replicas), "--repair-delay", "1s", "--max-size", "90%"},
	})
	for _, peer := range w.Peers {
		disk, err := mesh.MountFreezableDisk(peer, diskSize)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, disk.Unmount()) })
		w.disks[peer] = disk
	}
	require.NoError(t, w.Start(t.Context()))
	return w
}

// violation reports a broken promise, with the time by which to find it in the peers' logs.
func (w *world) violation(format string, args ...any) {
	w.t.Helper()
	w.tally.violated()
	w.t.Errorf("%s %s", clock(), fmt.Sprintf(format, args...))
}

func clock() string { return time.Now().Format("15:04:05.000") }

// pause paces the load and sets how long a fault lasts. It reports false if ctx ended first.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

func pick[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(rng.Int64N(int64(most-least)))
}
