package reachability

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	roundInterval = time.Second
	// retriesPerRound bounds the remembered peers that a round probes, and othersPerRound the others.
	retriesPerRound = 4
	othersPerRound  = 3
	// lateConnect is how long the dials to a peer go on after it has been found unreachable.
	lateConnect = 3 * time.Second
	// shutdownTime is how long a peer that is stopping may go on answering calls after it has closed its blob port.
	shutdownTime = 3 * time.Second
)

// ping is the call that every mesh answers.
var ping = mesh.Method[struct{}, struct{}]{Name: "ping", Patience: 2 * time.Second}

func (c *Client) probeInRounds() {
	for sleep(c.ctx, roundInterval) {
		c.round()
		c.expireReports()
	}
}

// round forgets the processes that have stopped, and probes those that have waited longest.
func (c *Client) round() {
	c.mu.Lock()
	defer c.mu.Unlock()
	view := c.mesh.View()
	maps.DeleteFunc(c.failures, func(key process, _ *failure) bool {
		member := view.Member(key.name)
		return !member.Live() || member.Boot != key.boot
	})
	due := slices.SortedFunc(maps.Keys(c.failures), func(a, b process) int { return c.failures[a].probed.Compare(c.failures[b].probed) })
	for _, key := range due[:min(len(due), retriesPerRound)] {
		c.startProbeLocked(view.Member(key.name))
	}
	if !c.blockedLocked() {
		return
	}
	// Downloads avoid the mesh meanwhile, so nothing else would find the peers that can be reached.
	others := slices.DeleteFunc(slices.Clone(view.Members), func(m mesh.Member) bool {
		return m.Name == c.mesh.Name() || !m.Responsive() || c.failures[processOf(m)] != nil
	})
	rand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	for _, member := range others[:min(len(others), othersPerRound)] {
		c.startProbeLocked(member)
	}
}

func (c *Client) startProbe(peer mesh.Member) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.startProbeLocked(peer)
}

// startProbeLocked probes a peer in the background, unless that is under way.
func (c *Client) startProbeLocked(peer mesh.Member) {
	key := processOf(peer)
	if c.probing[key] || c.ctx.Err() != nil {
		return
	}
	c.probing[key] = true
	var failingFor time.Duration
	if known := c.failures[key]; known != nil {
		known.probed = time.Now()
		failingFor = time.Since(known.since)
	}
	c.workers.Go(func() {
		c.probe(peer, failingFor)
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.probing, key)
	})
}

// probe dials a peer's blob port, and records the result within seven quarters of the peer timeout.
// It dials twice, because the kernel takes a second to repeat a lost SYN.
func (c *Client) probe(peer mesh.Member, failingFor time.Duration) {
	ctx, cancel := context.WithTimeout(c.ctx, 2*c.peerTimeout+lateConnect)
	defer cancel()
	var dialing, calling sync.WaitGroup
	defer dialing.Wait()
	defer calling.Wait()
	var refused, answered atomic.Bool
	dial := func() {
		conn, err := c.mesh.DialBlobs(ctx, peer)
		if err != nil {
			refused.CompareAndSwap(false, isRefusal(err))
			return
		}
		_ = conn.Close() // nothing was sent
		cancel()
		c.reached(peer)
	}
	firewalled := func() bool { return answered.Load() && (!refused.Load() || failingFor >= shutdownTime) }

	dialing.Go(dial)
	if !sleep(ctx, c.peerTimeout*3/4) {
		return
	}
	dialing.Go(dial)
	calling.Go(func() {
		_, err := mesh.Call(ctx, c.mesh, peer.Name, ping, struct{}{})
		answered.Store(err == nil)
	})
	if !sleep(ctx, c.peerTimeout) {
		return
	}
	c.failed(ctx, peer, firewalled())
	calling.Wait()
	c.failed(ctx, peer, firewalled())
	if firewalled() && failingFor >= Grace && ctx.Err() == nil {
		c.sendReport(ctx, peer)
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
