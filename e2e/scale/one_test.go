//go:build e2e

package scale

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/peertest"
	"github.com/kuik-mesh/kuik-mesh/p2p/membertest"
)

// These are in members that start to pull in each second.
const (
	// schedulerRate is what Kubernetes' scheduler manages.
	schedulerRate = 100
	// burstRate is for pulls that no scheduler spaces out, such as those of a prefetch to all nodes.
	burstRate = 2500
)

// TestScaleOneAmongMany takes one real process, under the chart's memory limit, through the events that load a single peer most.
// Each subtest can be run alone.
func TestScaleOneAmongMany(t *testing.T) {
	members := setting(t, "KUIK_SCALE_MEMBERS", bySize(100, 5000))
	s := newScene(t, members)
	s.join(t)
	t.Run("Idle", s.idle)
	require.NoError(t, s.played.Mesh.OpenHosts())
	t.Run("PinChange", s.pinChange)
	t.Run("RolloutAsCoordinator", s.rolloutAsCoordinator)
	t.Run("RolloutOverConnections", s.rolloutOverConnections)
	t.Run("BurstAsCoordinator", s.burstAsCoordinator)
	t.Run("RolloutAsShardOwner", s.rolloutAsShardOwner)
	t.Run("Status", s.status)
	t.Run("Churn", s.churn)
	// Three peers of this release try a dead address. Those of the first release all do, and the peer need only survive that.
	t.Run("Return", func(t *testing.T) { s.underLoad(t, s.restart(t, 3)) })
	t.Run("Rush", func(t *testing.T) { s.measure(t, s.restart(t, bySize(20, 200))) })

	charged, err := s.cgroup.Peak()
	require.NoError(t, err)
	t.Logf("among %d members: the cgroup's peak is %.0f MiB; the peer suspected a live member %d times",
		members, mebibytes(charged), s.played.Mesh.Suspicions())
	assert.Less(t, charged, int64(memoryBudget), "the cgroup's peak")
}

// join starts the real peer, and gives it the images and pins of a cluster that is in use.
func (s *scene) join(t *testing.T) {
	start := time.Now()
	require.NoError(t, s.peer.Start(t.Context()))
	s.awaitMembers(t)
	used := meter{peer: s.peer, started: start}.read(t)
	t.Logf("joined in %.1f s: peak %.0f MiB, %.2f s of CPU", used.elapsed.Seconds(), mebibytes(used.peak), used.cpu.Seconds())
	assert.Less(t, used.peak, int64(memoryBudget), "peak resident memory")

	require.NoError(t, s.played.AddPins(t.Context(), namespaces))
	var pulls errgroup.Group
	pulls.SetLimit(4)
	for i := range bySize(3, imagesOnEveryNode) {
		image := s.upstream.PushNew(fmt.Sprint("system-", i), "v1", 100<<10, 50<<10, 20<<10)
		s.images = append(s.images, image)
		pulls.Go(func() error { return s.pull(t.Context(), image) })
	}
	require.NoError(t, pulls.Wait())
	for _, image := range s.images {
		s.awaitReplicas(t, image)
	}
}

// idle measures the peer while nothing changes. A routine exchange of member lists comes too seldom for a short test to
// meet it reliably. So the cost of one is measured, and those that happened to come are replaced by the number that is due.
func (s *scene) idle(t *testing.T) {
	played := s.played.Mesh
	played.Reciprocate(true)
	defer played.Reciprocate(false)
	const samples = 4
	exchange := played.Exchange()
	membertest.Pause(t.Context(), bySize(0, 20*time.Second)) // the new replicas are announced, and idle connections closed
	meter := startMeter(t, s.peer)
	before := played.Exchanges()
	membertest.Pause(t.Context(), time.Duration(setting(t, "KUIK_SCALE_IDLE", bySize(2, 60)))*time.Second)
	window := meter.read(t)
	came := played.Exchanges() - before

	meter = startMeter(t, s.peer)
	for range samples {
		require.NoError(t, exchange(t.Context()))
	}
	membertest.Pause(t.Context(), bySize(0, 500*time.Millisecond)) // the peer merges a list after it has sent its own
	exchanges := meter.read(t)

	// In each interval the peer starts one exchange, and on average one member starts another with it.
	interval := played.ExchangeInterval()
	missing := (2*window.elapsed.Seconds()/interval.Seconds() - float64(came)) / samples
	whole := window
	whole.cpu += time.Duration(missing * float64(exchanges.cpu))
	whole.bytes += int64(missing * float64(exchanges.bytes))
	t.Logf("for %.0f s, in which %d member lists were exchanged: %.0f MiB, %.2f%% of a core, %.1f KB/s",
		window.elapsed.Seconds(), came, mebibytes(window.resident), window.percentOfCore(), window.kilobytesPerSecond())
	t.Logf("with two exchanges in %v, of %v of CPU and %d KB each: peak %.0f MiB, %.2f%% of a core, %.1f KB/s",
		interval, (exchanges.cpu / samples).Round(time.Millisecond), exchanges.bytes/samples/1000,
		mebibytes(exchanges.peak), whole.percentOfCore(), whole.kilobytesPerSecond())
	assert.Less(t, max(window.peak, exchanges.peak), int64(memoryBudget), "peak resident memory")
	if isFull() {
		assert.Less(t, whole.percentOfCore(), 2.0, "percent of a core")
		assert.Less(t, whole.kilobytesPerSecond(), 20.0, "KB a second, sent and received")
	}
}

// pinChange has the peer receive changes, and then apply one itself.
func (s *scene) pinChange(t *testing.T) {
	s.underLoad(t, func() {
		for range bySize(1, 5) {
			pushes, err := s.played.ChangePins(t.Context(), "namespace-0")
			assert.NoError(t, err)
			t.Logf("%d members pushed a change to the peer", pushes)
		}
		pin := api.Pin{Image: s.repository(s.images[0].Repository) + ":v1"}
		set, err := s.peer.API.SetPins(t.Context(), api.PinSet{Owner: pinOwner, Pins: []api.Pin{pin}})
		assert.NoError(t, err)
		assert.Len(t, set.Pins, 1)
	})
	all, err := s.peer.API.Pins(t.Context())
	require.NoError(t, err)
	assert.Len(t, all.Sets, namespaces+1)
}

// rollOut has every member do its part of a rollout, and returns how many of them had to ask upstream.
func (s *scene) rollOut(t *testing.T, perSecond int, part func(*membertest.Member) (upstream bool, _ error)) int64 {
	members := s.played.Mesh.Members()
	var asked atomic.Int64
	s.underLoad(t, func() {
		start := time.Now()
		var parts errgroup.Group
		for member := range membertest.Paced(t.Context(), members, perSecond) {
			parts.Go(func() error {
				upstream, err := part(member)
				if upstream {
					asked.Add(1)
				}
				return err
			})
		}
		rate := float64(len(members)) / time.Since(start).Seconds()
		assert.NoError(t, parts.Wait())
		t.Logf("%d members arrived, %.0f a second; %d had to ask upstream", len(members), rate, asked.Load())
	})
	return asked.Load()
}

func (s *scene) rolloutAsCoordinator(t *testing.T) {
	s.coordinate(t, s.layers[0], setting(t, "KUIK_SCALE_RATE", schedulerRate))
}

// rolloutOverConnections is what a firewall that drops UDP makes of a rollout.
func (s *scene) rolloutOverConnections(t *testing.T) {
	s.played.Mesh.UseConnectionsOnly(true)
	defer s.played.Mesh.UseConnectionsOnly(false)
	s.coordinate(t, s.layers[1], schedulerRate)
}

func (s *scene) burstAsCoordinator(t *testing.T) {
	s.coordinate(t, s.layers[2], setting(t, "KUIK_SCALE_BURST", burstRate))
}

func (s *scene) coordinate(t *testing.T, layer peertest.Blob, perSecond int) {
	copies := s.rollOut(t, perSecond, func(member *membertest.Member) (bool, error) { return s.played.Download(t.Context(), member, layer) })
	if isFull() {
		assert.EqualValues(t, 1, copies, "members that were sent upstream")
	}
}

func (s *scene) rolloutAsShardOwner(t *testing.T) {
	image := s.upstream.PushNew(rolloutRepository, "v2", 100<<10)
	require.NoError(t, s.pull(t.Context(), image))
	s.awaitReplicas(t, image)
	s.rollOut(t, setting(t, "KUIK_SCALE_RATE", schedulerRate), func(member *membertest.Member) (bool, error) {
		return s.played.Pull(t.Context(), member, s.tagOf(image))
	})
	listed, err := s.played.Listed(t.Context(), s.tagOf(image))
	require.NoError(t, err)
	assert.Greater(t, listed, replicas, "the members' replicas have reached the record")
	t.Logf("the record lists %d replicas", listed)
}

// status asks for all that kuik-peer status, kuik-peer images, the status page and Prometheus read.
func (s *scene) status(t *testing.T) {
	s.underLoad(t, func() {
		listed, err := s.peer.API.Images(t.Context())
		assert.NoError(t, err)
		assert.Empty(t, listed.Silent)
		assert.Len(t, mesh.Holders(listed, s.images[0].Digest), len(s.played.Mesh.Members())+1)
		for _, path := range []string{"/status", "/status/activity", "/metrics"} {
			start := time.Now()
			body, err := s.peer.Get(t.Context(), path)
			assert.NoError(t, err)
			t.Logf("%s: %d KB in %v", path, len(body)/1000, time.Since(start).Round(time.Millisecond))
		}
	})
}

// churn changes members faster than an upgrade at the chart's surge does: each second, two restart and two are replaced.
func (s *scene) churn(t *testing.T) {
	played := s.played.Mesh
	played.Reciprocate(true)
	defer played.Reciprocate(false)
	s.underLoad(t, func() {
		replace := false
		others := played.Members()[1:]
		for member := range membertest.Paced(t.Context(), others[:min(len(others), bySize(6, 80))], 4) {
			if replace {
				played.Kill(member)
				played.Join()
			} else {
				played.Restart(member)
			}
			replace = !replace
		}
	})
	s.awaitMembers(t)
}

// restart starts the peer again after the members have declared it dead. In the event that it returns, so many of them join it at once.
func (s *scene) restart(t *testing.T, rush int) (event func()) {
	played := s.played.Mesh
	s.peer.Kill()
	require.NoError(t, poll.Until(t.Context(), time.Minute, func(context.Context) error {
		played.DeclarePeerDead()
		if played.PeerIsLive() {
			return fmt.Errorf("the members still list %s", s.peer)
		}
		return nil
	}))
	exchange := played.Exchange()
	require.NoError(t, s.peer.Start(t.Context()))
	return func() {
		start := time.Now()
		var served atomic.Int64
		var exchanges sync.WaitGroup
		for range rush {
			exchanges.Go(func() {
				if exchange(t.Context()) == nil {
					served.Add(1)
				}
			})
		}
		exchanges.Wait()
		assert.Positive(t, served.Load())
		s.awaitMembers(t)
		t.Logf("it served %d of %d simultaneous exchanges of member lists, and was a member again within %.1f s",
			served.Load(), rush, time.Since(start).Seconds())
		membertest.Pause(t.Context(), bySize(0, 15*time.Second))
	}
}
