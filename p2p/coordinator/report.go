package coordinator

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	// maxCandidates is how many peers in rendezvous order may coordinate a blob for this one.
	maxCandidates      = 6
	rememberedRankings = 256
	// A download without a source waits for a busy coordinator for this many timeouts. That is
	// time for the handshakes of thousands of peers, and turning elsewhere can cause a second download.
	busyTimeouts = 25
	// busyInterval is the time to the next progress report, after one that the coordinator was too busy for.
	busyInterval = 2 * time.Second
)

// ranking is the first live peers for a digest, in one epoch of the member list.
type ranking struct {
	epoch uint64
	names []string
}

// candidates returns the responsive peers that rank first for a digest, as far as they rank before this one.
func (c *Coordinator) candidates(digest string) []string {
	view := c.mesh.View()
	ranked, known := c.rankings.Get(digest)
	if !known || ranked.epoch != view.Epoch {
		ranked = ranking{view.Epoch, rank.First(digest, view.Live, maxCandidates)}
		c.rankings.Add(digest, ranked)
	}
	names := ranked.names
	if slices.ContainsFunc(names, func(name string) bool { return !view.Member(name).Responsive() }) {
		names = rank.First(digest, view.Responsive, maxCandidates)
	}
	if own := slices.Index(names, c.mesh.Name()); own >= 0 {
		return names[:own]
	}
	return names
}

// Report sends the state of a download to its tree's coordinator, and returns that coordinator's advice.
// If the peers that rank first do not respond, this peer acts as the coordinator.
func (c *Coordinator) Report(ctx context.Context, key Key, report wave.Report) (wave.Advice, error) {
	method := c.method
	method.Patience = report.Patience(method.Patience)
	if report.State == wave.Seeking {
		method.BusyPatience = busyTimeouts * method.Patience
	}
	for name := range c.inTurn(ctx, c.candidates(key.Digest), method.Patience) {
		advice, err := mesh.Call(ctx, c.mesh, name, method, request{key, report})
		if err == nil || ctx.Err() != nil {
			return advice, err
		}
		if errors.Is(err, mesh.ErrBusy) && report.State != wave.Seeking {
			return wave.Advice{Next: busyInterval}, err
		}
	}
	return c.advise(ctx, key, report)
}

// inTurn yields the first wave.Successors candidates, and then the best of the others that has answered a ping.
// Without that one, the loss of two peers would make each peer of a rollout its own coordinator, and send each upstream.
// The pings run while the last successor is waited for, so that they add nothing to its timeout.
func (c *Coordinator) inTurn(ctx context.Context, candidates []string, timeout time.Duration) iter.Seq[string] {
	return func(yield func(string) bool) {
		for _, name := range candidates[:min(len(candidates), wave.Successors-1)] {
			if !yield(name) {
				return
			}
		}
		if len(candidates) < wave.Successors {
			return
		}
		ctx, cancel := context.WithTimeout(ctx, timeout)
		var pings sync.WaitGroup
		defer pings.Wait()
		defer cancel()
		lastFailed := loop.NewSignal()
		var standIn string
		pings.Go(func() {
			if lastFailed.Wait(ctx, timeout/2) {
				standIn = c.firstToAnswer(ctx, candidates[wave.Successors:])
			}
		})
		if !yield(candidates[wave.Successors-1]) {
			return
		}
		lastFailed.Notify()
		pings.Wait()
		if standIn != "" {
			yield(standIn)
		}
	}
}

// firstToAnswer pings all the named peers, and returns the first in their order that answers before ctx ends, or "".
func (c *Coordinator) firstToAnswer(ctx context.Context, names []string) string {
	var pings sync.WaitGroup
	defer pings.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make([]chan error, len(names))
	for i, name := range names {
		results[i] = make(chan error, 1)
		pings.Go(func() { results[i] <- c.mesh.Ping(ctx, name) })
	}
	for i, name := range names {
		if err := <-results[i]; err == nil || errors.Is(err, mesh.ErrBusy) {
			return name
		}
	}
	return ""
}
