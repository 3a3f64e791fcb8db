//go:build e2e && !race

package virtual

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	// seedCount is one page of the pods that a peer lists in Kubernetes.
	seedCount = 16
	// startInterval is the pause between two tenths of the peers when the cluster is installed.
	startInterval = 500 * time.Millisecond
	// agreeWithin is how long the member lists may take to follow an event.
	agreeWithin = 4 * time.Minute
	// windDown is how long memberlist's last probe may outlive a peer.
	windDown = 20 * time.Second
)

var (
	zones        = []string{"zone-a", "zone-b", "zone-c"}
	peerLink     = memnet.Link{Latency: 250 * time.Microsecond}
	registryLink = memnet.Link{Latency: 20 * time.Millisecond}
)

// cluster is a registry and a mesh of peers with their production settings. Only the test's goroutine changes it.
type cluster struct {
	t        *testing.T
	size     int
	random   *rand.Rand
	dir      string
	ring     secret.Ring
	log      *slog.Logger
	lan      *memnet.Network
	upstream *testregistry.Registry
	// machines has those that have gone too.
	machines []*machine
	images   []*image
	pulls    pulls
	// pushes and pushedBytes count the images that upstream has been given.
	pushes      int
	pushedBytes int64
	// removed has the names of the machines that the orchestrator knows to be gone for good.
	removed sync.Map
}

// newCluster starts the registry but no peer. Call it in a bubble.
func newCluster(t *testing.T, size int, log *slog.Logger) *cluster {
	c := &cluster{t: t, size: size, random: rand.New(rand.NewPCG(1, uint64(size))), dir: memoryDir(t), log: log, lan: memnet.New()}
	require.NoError(t, os.WriteFile(c.secretFile(), secret.Generate(), 0o600))
	var err error
	c.ring, err = secret.Load(c.secretFile())
	require.NoError(t, err)
	listener, err := c.lan.AddHost("upstream", registryLink).Listen(t.Context(), "tcp", "upstream:5000")
	require.NoError(t, err)
	c.upstream, err = testregistry.Start(testregistry.Options{Listener: listener})
	require.NoError(t, err)
	t.Cleanup(func() {
		together(c.running(), (*machine).release)
		c.pulls.wait()
		c.upstream.Close()
		time.Sleep(windDown)
	})
	return c
}

// memoryDir is a temporary directory in memory if the system has one. A real disk would take most of the run to sync.
func memoryDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "kuik-virtual-")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (c *cluster) secretFile() string { return filepath.Join(c.dir, "secret") }

// install starts the peers, a tenth at a time, and waits until all know each other.
func (c *cluster) install() {
	c.start([]*machine{c.addMachine(zones[0])})
	for len(c.machines) < c.size {
		var batch []*machine
		for len(batch) < max(c.size/10, 1) && len(c.machines) < c.size {
			batch = append(batch, c.addMachine(zones[len(c.machines)%len(zones)]))
		}
		c.start(batch)
		time.Sleep(startInterval)
	}
	c.awaitAgreement()
}

func (c *cluster) addMachine(zone string) *machine {
	// The names are as long as a cloud's, since they are much of gossip and of records.
	name := fmt.Sprintf("ip-10-0-%03d-%03d.eu-west-1.compute.internal", len(c.machines)/250, len(c.machines)%250)
	cfg := node.DefaultConfig()
	cfg.Name = name
	cfg.Zone = zone
	cfg.DataDir = filepath.Join(c.dir, name)
	cfg.SecretFile = c.secretFile()
	// These two default to shares of the disk, which would make the results depend on the machine.
	cfg.MaxSize = node.Size{Bytes: 1 << 30}
	cfg.MinFree = node.Size{}
	cfg.Upstream.Insecure = []string{c.upstream.Address()}
	cfg.AwaitRemoval = c.awaitRemoval
	cfg.Log = c.log.With("on", name)
	m := newMachine(c.t, cfg, c.lan.AddHost(name, peerLink))
	c.machines = append(c.machines, m)
	return m
}

// awaitRemoval stands for the API server, which a peer asks about the Node of a vanished peer.
func (c *cluster) awaitRemoval(ctx context.Context, name string) bool {
	if _, removed := c.removed.Load(name); removed {
		return true
	}
	<-ctx.Done()
	return false
}

// start opens a peer on each machine at the same moment. Each is given some of the running peers to join.
func (c *cluster) start(machines []*machine) {
	running := c.running()
	for _, m := range machines {
		m.seeds = nil
		for _, seed := range c.sample(running, seedCount) {
			m.seeds = append(m.seeds, seed.peer.MeshAddress())
		}
	}
	together(machines, (*machine).start)
	if slices.ContainsFunc(machines, func(m *machine) bool { return m.peer == nil }) {
		c.t.FailNow()
	}
}

func (c *cluster) running() []*machine {
	return slices.DeleteFunc(slices.Clone(c.machines), func(m *machine) bool { return m.peer == nil })
}

func (c *cluster) runningIn(zone string) []*machine {
	return slices.DeleteFunc(c.running(), func(m *machine) bool { return m.cfg.Zone != zone })
}

// sample returns up to count of the machines, in random order.
func (c *cluster) sample(machines []*machine, count int) []*machine {
	shuffled := slices.Clone(machines)
	c.random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
	return shuffled[:min(count, len(shuffled))]
}

func together(machines []*machine, do func(*machine)) {
	var doing sync.WaitGroup
	for _, m := range machines {
		doing.Go(func() { do(m) })
	}
	doing.Wait()
}

// awaitAgreement waits until each running peer has listed exactly the running peers as live.
func (c *cluster) awaitAgreement() {
	c.t.Helper()
	behind := c.running()
	running := map[string]bool{}
	for _, m := range behind {
		running[m.cfg.Name] = true
	}
	// It stops at the first peer that is behind, because to read all the lists costs the square of the size.
	for start := time.Now(); len(behind) > 0; {
		difference := disagreement(behind[0].peer.Peers(), running)
		if difference == "" {
			behind = behind[1:]
			continue
		}
		require.Less(c.t, time.Since(start), agreeWithin, "with %d peers, %s %s", c.size, behind[0].cfg.Name, difference)
		time.Sleep(time.Second)
	}
}

// disagreement describes one way in which a member list differs from the running peers, or is empty.
func disagreement(members []api.Peer, running map[string]bool) string {
	live := 0
	for _, member := range members {
		isLive := member.State != "dead" && member.State != "left"
		if isLive != running[member.Name] {
			return fmt.Sprintf("wrongly lists %s as %s", member.Name, member.State)
		}
		if isLive {
			live++
		}
	}
	if live < len(running) {
		return fmt.Sprintf("knows %d of %d peers", live, len(running))
	}
	return ""
}
