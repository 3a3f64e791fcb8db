package download_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/disk/disktest"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
)

// maxLoss is what a sick peer may cost a healthy one.
const maxLoss = 3 * time.Second

func diskFaults() map[string]func(*disktest.Disk) {
	return map[string]func(*disktest.Disk){
		"frozen": (*disktest.Disk).Freeze,
		"hung":   (*disktest.Disk).Hang,
		"slow":   func(d *disktest.Disk) { d.Delay(500 * time.Millisecond) },
	}
}

func hosts(peers ...*nodetest.Peer) (hosts []*memnet.Host) {
	for _, p := range peers {
		hosts = append(hosts, p.Host)
	}
	return hosts
}

func TestALeaseHolderThatLosesItsRouteHoldsUpNobody(t *testing.T) {
	run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
		const bandwidth = mib
		peers := s.add(4, bandwidth)
		waits := s.startChain(peers...)
		time.Sleep(time.Second)
		s.Network.Partition(hosts(peers[0]), []*memnet.Host{s.UpstreamHost})
		for _, wait := range waits[1:] {
			assert.Less(t, wait(), s.timeFor(bandwidth)+maxLoss)
		}
		assert.Less(t, waits[0](), 2*s.timeFor(bandwidth)+maxLoss, "its own runtime")
		assert.LessOrEqual(t, s.copies(), 1.15)
		assert.Equal(t, []string{peers[0].Name}, s.reporting(api.CodeUpstreamFailing, peers))
	})
}

func TestAPeerOnASlowLinkSaysSo(t *testing.T) {
	const fast, slow = 8 * mib, mib / 2
	t.Run("in a rollout", func(t *testing.T) {
		run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
			peers := s.add(3, fast)
			limit(peers[2].Host, slow)
			for _, wait := range s.startChain(peers...) {
				wait()
			}
			assert.Equal(t, []string{peers[2].Name}, s.reporting(api.CodeLinkSlow, peers))
			assert.Contains(t, s.problem(peers[2], api.CodeLinkSlow), "KiB/s")

			limit(peers[2].Host, fast)
			s.Push("v2", testregistry.NewImage(testregistry.Spec{Seed: 2, Layers: []int64{4 * mib}}))
			s.start("v2", peers[2])()
			assert.Empty(t, s.reporting(api.CodeLinkSlow, peers), "once the link is mended")
		})
	})
	t.Run("as a holder", func(t *testing.T) {
		run(t, []int64{12 * mib}, func(t *testing.T, s *scene) {
			holder := s.addHolders(1, slow/2)[0]
			time.Sleep(10 * time.Second) // it has not been fast lately
			p := s.add(1, fast)[0]
			s.pull(p)
			time.Sleep(2 * time.Second)
			assert.Equal(t, []string{holder.Name}, s.reporting(api.CodeLinkSlow, []*nodetest.Peer{holder, p}))
		})
	})
	t.Run("but not behind a slow registry", func(t *testing.T) {
		run(t, []int64{2 * mib}, func(t *testing.T, s *scene) {
			peers := s.add(3, fast)
			s.Push("other", testregistry.NewImage(testregistry.Spec{Seed: 2, Layers: []int64{2 * mib}}))
			s.start("other", peers[1])()
			limit(s.UpstreamHost, slow)
			for _, wait := range s.startChain(peers...) {
				wait()
			}
			assert.Empty(t, s.reporting(api.CodeLinkSlow, peers))
			assert.Empty(t, s.reporting(api.CodeUpstreamFailing, peers))
		})
	})
}

func TestALeaseHolderWhoseDiskFailsServesItsRuntimeAndItsChildren(t *testing.T) {
	for name, fault := range diskFaults() {
		for when, after := range map[string]time.Duration{"before the pull": 0, "during the pull": time.Second} {
			t.Run(name+" "+when, func(t *testing.T) {
				run(t, []int64{10 * mib}, func(t *testing.T, s *scene) {
					const bandwidth = 4 * mib
					peers := s.add(3, bandwidth)
					sick := peers[0]
					time.AfterFunc(after, func() { fault(sick.Disk) })
					time.Sleep(time.Millisecond)
					waitForSick := s.start("v1", sick)
					s.Await("it has the lease", func() bool { return s.Upstream.Counts().Gets[s.layer.Digest] > 0 })
					assert.Less(t, s.pull(peers[1:]...), s.timeFor(bandwidth)+maxLoss)
					assert.Less(t, waitForSick(), s.timeFor(bandwidth)+maxLoss)
					assert.LessOrEqual(t, s.copies(), 1.1)
					s.awaitStored(peers[1:]...)
					s.Await("it says so", func() bool { return s.problem(sick, api.CodeDiskSlow, api.CodeDiskFailing) != "" })
				})
			})
		}
	}
}

func TestAHolderWhoseDiskFailsHoldsUpNobody(t *testing.T) {
	for name, fault := range diskFaults() {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{4 * mib}, func(t *testing.T, s *scene) {
				const bandwidth = 2 * mib
				holder := s.addHolders(1, bandwidth)[0]
				wait := s.start("v1", s.add(1, bandwidth)...)
				time.Sleep(500 * time.Millisecond)
				fault(holder.Disk)
				assert.Less(t, wait(), s.timeFor(bandwidth)+maxLoss)
			})
		})
	}
}

func TestCloseDoesNotWaitForAFrozenDisk(t *testing.T) {
	for name, size := range map[string]int64{"after the last byte": 256 * kib, "during the download": 8 * mib} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{size}, func(t *testing.T, s *scene) {
				p := s.add(1, mib)[0]
				client := s.runtime(p)
				p.Disk.Freeze()
				time.AfterFunc(time.Minute, p.Disk.Recover)
				go func() { _ = client.Blob(t.Context(), s.layer.Digest) }() // Close may cut it
				time.Sleep(2 * time.Second)
				require.Positive(t, p.Fetcher.Downloads())
				began := time.Now()
				p.Fetcher.Close()
				assert.Less(t, time.Since(began), maxLoss)
				p.Disk.Recover()
				s.Await("the layer is no longer held", func() bool { return !p.Blobs.Reading(s.layer.Digest) })
			})
		})
	}
}

func TestABlockedBlobPortDelaysOnePull(t *testing.T) {
	for name, blocked := range map[string]func(holders []*nodetest.Peer) []*memnet.Host{
		"of every node": func([]*nodetest.Peer) []*memnet.Host { return nil },
		"of one node":   func(holders []*nodetest.Peer) []*memnet.Host { return hosts(holders[0]) },
	} {
		t.Run(name, func(t *testing.T) {
			run(t, []int64{256 * kib}, func(t *testing.T, s *scene) {
				holders := s.add(3, 0)
				tags := []string{"v1", "v2", "v3"}
				for seed, tag := range tags[1:] {
					s.Push(tag, testregistry.NewImage(testregistry.Spec{Seed: seed + 1}))
				}
				to := blocked(holders)
				if to != nil {
					holders = holders[:1]
				}
				for _, tag := range tags {
					for _, holder := range holders {
						s.start(tag, holder)()
					}
				}
				time.Sleep(5 * time.Second) // the pulls are recorded
				p := s.add(1, 0)[0]
				s.Network.Block(memnet.Rule{To: to, Port: blobPort})

				assert.Less(t, s.start("v1", p)(), 2*time.Second)
				assert.Less(t, s.start("v2", p)(), 200*time.Millisecond)
				time.Sleep(30 * time.Second)
				assert.Less(t, s.start("v3", p)(), 200*time.Millisecond)
				assert.Regexp(t, fmt.Sprintf(`n\d \([\d.]+:%d\)`, blobPort), s.problem(p, api.CodeBlobPortUnreachable))
			})
		})
	}
}

func TestANodeThatAcceptsNoConnectionsCostsAPeerTwoSecondsInAll(t *testing.T) {
	run(t, nil, func(t *testing.T, s *scene) {
		sick := s.add(2, 0)[1]
		for port := uint16(blobPort - 2); port <= blobPort; port++ {
			s.Network.Block(memnet.Rule{To: hosts(sick), Protocol: "tcp", Port: port})
		}
		p := s.add(1, 0)[0]
		time.Sleep(10 * time.Second) // the sick peer connects to it, for calls in both directions
		var total time.Duration
		for seed := range 6 {
			s.Push("next", testregistry.NewImage(testregistry.Spec{Seed: seed + 1}))
			s.start("next", sick)()
			total += s.start("next", p)()
			time.Sleep(10 * time.Second)
		}
		assert.Less(t, total, 2*time.Second)
		assert.Contains(t, s.problem(p, api.CodeBlobPortUnreachable), sick.Name)
	})
}

func TestAPullWaitsForAHungDiskThatHasTheOnlyCopy(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		image := c.Push("v1", nodetest.NewImage(1))
		p.Prefetch("v1", "")
		c.Upstream.Fail(testregistry.Fault(503))
		p.Disk.Hang()
		time.AfterFunc(15*time.Second, p.Disk.Recover)
		pulled, err := p.Pull("v1", "")
		require.NoError(t, err)
		assert.Equal(t, image.Digest, pulled)
	})
}
