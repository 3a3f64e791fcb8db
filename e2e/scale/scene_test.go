//go:build e2e

package scale

import (
	"context"
	"fmt"
	"math"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
	"github.com/kuik-mesh/kuik-mesh/node/peertest"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/membertest"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	memoryBudget = 256 << 20
	// The real peer has so many images, which every node runs, and knows the pins of so many namespaces.
	imagesOnEveryNode = 20
	namespaces        = 200

	rolloutRepository = "rollout"
	// pinOwner is an owner whose changes the real peer applies.
	pinOwner = "shop"
)

// scene is one real peer in a mesh whose other members are played. The peer has all the busy roles: it
// is the first shard owner of the pins and of one repository, and the coordinator of that repository's requests and of some layers.
type scene struct {
	peer     *mesh.Peer
	cgroup   *proc.Cgroup
	played   *peertest.Peers
	upstream *origin.Origin
	images   []origin.Image
	layers   []peertest.Blob
}

func newScene(t *testing.T, members int) *scene {
	network, hosts := mesh.Hosts(t, 2)
	subnet := netip.MustParsePrefix("198.19.0.0/16")
	require.NoError(t, network.Route(subnet, hosts[1]))
	upstream, err := origin.Start(hosts[1])
	require.NoError(t, err)
	t.Cleanup(upstream.Close)
	limit, env := chartMemory(t)
	cgroup, err := proc.NewCgroup(limit)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, cgroup.Close()) })

	s := &scene{upstream: upstream, cgroup: cgroup}
	// A digest decides who coordinates, and each scope has a distribution tree of its own.
	layer := digest.FromString("layer").String()
	for scope := range 3 {
		key := coordinator.Key{Scope: fmt.Sprint("registry-", scope), Digest: layer}
		s.layers = append(s.layers, peertest.Blob{Key: key, Size: 200 << 20, Takes: bySize(time.Second, 4*time.Second)})
	}
	roles := []string{peertest.PinShard, pinOwner, s.repository(rolloutRepository), layer}
	config := mesh.Config{Binary: peerBinary, Hosts: hosts[:1], Zones: zones, PlainHTTP: []string{upstream.Address()}, Env: env}
	s.peer = mesh.Prepare(t, config).Peers[0]
	s.peer.Cgroup = cgroup
	s.peer.Name = nameThatRanksHigh(roles)
	s.peer.DropFlag("--name")
	ring, err := secret.Load(s.peer.SecretFile)
	require.NoError(t, err)
	s.played = peertest.New(membertest.Config{
		Enter: hosts[1].Do, Subnet: subnet, Ring: ring, Members: members - 1, Zones: zones,
		PeerName: s.peer.Name, PeerAddress: netip.MustParseAddrPort(s.peer.MeshAddress), PeerRanksFirst: roles,
	})
	t.Cleanup(s.played.Mesh.Close)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	require.NoError(t, s.played.Mesh.Start(ctx))
	s.peer.Flags = append(s.peer.Flags, "--name", s.peer.Name, "--join", s.played.Mesh.Seed())
	return s
}

// nameThatRanksHigh returns a name that few others come before, for any of the keys.
func nameThatRanksHigh(keys []string) string {
	for i := 0; ; i++ {
		name := fmt.Sprint("real-", i)
		if !slices.ContainsFunc(keys, func(key string) bool { return rank.KeyOf(key).Score(name) < math.MaxUint64/8*7 }) {
			return name
		}
	}
}

// repository returns the name under which the mesh knows one of upstream's.
func (s *scene) repository(path string) string { return s.upstream.Address() + "/" + path }

func (s *scene) tagOf(image origin.Image) peertest.Tag {
	return peertest.Tag{Repo: s.repository(image.Repository), Name: image.Tag}
}

// awaitReplicas waits until the real peer has made the default number of replicas of an image.
func (s *scene) awaitReplicas(t *testing.T, image origin.Image) {
	t.Helper()
	require.NoError(t, poll.Until(t.Context(), time.Minute, func(ctx context.Context) error {
		listed, err := s.played.Listed(ctx, s.tagOf(image))
		if err == nil && listed < replicas {
			return fmt.Errorf("%s lists %d replicas of %s", s.peer, listed, image.Repository)
		}
		return err
	}))
}

func (s *scene) pull(ctx context.Context, image origin.Image) error {
	return s.peer.Client(s.upstream.Address(), image.Repository).Expect(ctx, image.Tag, image.Digest)
}

// awaitMembers waits until the real peer and the played members list each other as alive.
func (s *scene) awaitMembers(t *testing.T) {
	t.Helper()
	want := []string{s.peer.Name}
	for _, member := range s.played.Mesh.Members() {
		want = append(want, member.Name)
	}
	slices.Sort(want)
	require.NoError(t, poll.Until(t.Context(), time.Minute, func(ctx context.Context) error {
		if !s.played.Mesh.PeerIsLive() {
			return fmt.Errorf("the members do not list %s", s.peer)
		}
		alive, err := s.peer.Alive(ctx)
		if err == nil && !slices.Equal(alive, want) {
			return fmt.Errorf("%s lists %d members as alive, which are not the %d that are", s.peer, len(alive), len(want))
		}
		return err
	}))
}

// underLoad is measure, and at full size also requires that the peer answers in time.
func (s *scene) underLoad(t *testing.T, event func()) {
	t.Helper()
	inTime := s.measure(t, event)
	if isFull() {
		assert.GreaterOrEqual(t, inTime, 99.0, "percent of calls answered within the peer timeout")
	}
}

// measure checks the real peer's memory during an event, and returns what percentage of calls it answered in time.
// Meanwhile its node pulls twice a second, and ten members a second read a record from it. None of that may fail.
func (s *scene) measure(t *testing.T, event func()) float64 {
	t.Helper()
	s.played.Mesh.TakeAnswers()
	meter := startMeter(t, s.peer)
	driverCPU := ownCPU(t)
	ctx, stop := context.WithCancel(t.Context())
	var background sync.WaitGroup
	defer background.Wait()
	defer stop()
	var slowestPull time.Duration
	background.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			start := time.Now()
			assert.NoError(t, s.pull(t.Context(), s.images[i%len(s.images)]))
			slowestPull = max(slowestPull, time.Since(start))
			membertest.Pause(ctx, 500*time.Millisecond)
		}
	})
	background.Go(func() {
		for ctx.Err() == nil {
			background.Go(func() {
				_, _ = s.played.LookUp(t.Context(), s.played.Mesh.Random(), s.tagOf(s.images[0])) // it is recorded
			})
			membertest.Pause(ctx, 100*time.Millisecond)
		}
	})
	event()
	stop()
	background.Wait()
	used := meter.read(t)
	answers := s.played.Mesh.TakeAnswers()
	t.Logf("in %.1f s: peak %.0f MiB, %.2f s of CPU (%.0f%% of a core; the played members %.0f%%), %.1f MB; slowest pull %v",
		used.elapsed.Seconds(), mebibytes(used.peak), used.cpu.Seconds(), used.percentOfCore(),
		100*(ownCPU(t)-driverCPU).Seconds()/used.elapsed.Seconds(), float64(used.bytes)/1e6, slowestPull.Round(time.Millisecond))
	assert.Less(t, used.peak, int64(memoryBudget), "peak resident memory")
	return checkAnswers(t, answers, used)
}

// checkAnswers logs how the real peer answered. An answer that says "busy" does not count as one in time.
func checkAnswers(t *testing.T, answers []membertest.Answer, used cost) (percentInTime float64) {
	t.Helper()
	require.NotEmpty(t, answers)
	var times []time.Duration
	var inTime, busy int
	var failures []error
	for _, answer := range answers {
		times = append(times, answer.Took)
		switch {
		case answer.Err != nil:
			failures = append(failures, fmt.Errorf("%s: %w", answer.Method, answer.Err))
		case answer.Busy:
			busy++
		case answer.Took <= peerTimeout:
			inTime++
		}
	}
	slices.Sort(times)
	percentile := func(p int) time.Duration { return times[(len(times)-1)*p/100].Round(100 * time.Microsecond) }
	share := 100 * float64(inTime) / float64(len(answers))
	t.Logf("%d calls (%.0f a second, %v of all CPU for each): %.2f%% answered within %v, %d busy, %d failed; median %v, p99 %v, most %v",
		len(answers), float64(len(answers))/used.elapsed.Seconds(), (used.cpu / time.Duration(len(answers))).Round(time.Microsecond),
		share, peerTimeout, busy, len(failures), percentile(50), percentile(99), percentile(100))
	assert.Empty(t, failures[:min(len(failures), 3)], "the first of the calls that failed")
	return share
}

// ownCPU is what the test's process has used. It runs the played members.
func ownCPU(t *testing.T) time.Duration {
	t.Helper()
	usage, err := proc.UsageOf(os.Getpid())
	require.NoError(t, err)
	return usage.CPU
}
