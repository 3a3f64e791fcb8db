package gossip

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

const (
	tickInterval = 500 * time.Millisecond
	// A tick that is later than minStall counts as a stall of this process. Stalls count half after each stallHalfLife.
	minStall      = 100 * time.Millisecond
	stallHalfLife = 15 * time.Second
	// A death is held back for gracePerStall times the recent stalls, but at most for maxGrace.
	gracePerStall = 10
	maxGrace      = time.Minute
)

// deaths passes memberlist's verdicts to the member list. A process that is short of CPU, or was paused, misses acks and
// refutations that were sent in time. If it believed its verdicts, it would add repairs and joins to its load, and miss more.
// So while it has been stalling, a member is only suspect for a while, in which it can still refute its death.
type deaths struct {
	members *membership.List

	mu       sync.Mutex
	tickedAt time.Time
	stalls   time.Duration        // as of tickedAt
	held     map[string]time.Time // by name, until when
}

func newDeaths(members *membership.List) *deaths {
	return &deaths{members: members, held: map[string]time.Time{}}
}

// stallsAt includes a stall that has not ended in a tick yet, because memberlist's timers may be the first to run after it.
func (d *deaths) stallsAt(now time.Time) time.Duration {
	if d.tickedAt.IsZero() {
		return 0
	}
	elapsed := now.Sub(d.tickedAt)
	stalls := time.Duration(float64(d.stalls) * math.Exp2(-elapsed.Seconds()/stallHalfLife.Seconds()))
	if late := elapsed - tickInterval; late > minStall {
		stalls += late
	}
	return stalls
}

// declare is called when memberlist has lost a member.
func (d *deaths) declare(name string, now time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	grace := min(maxGrace, gracePerStall*d.stallsAt(now))
	if grace < tickInterval {
		d.members.SetGone(name)
		return
	}
	d.members.SetSuspect(name, true)
	d.held[name] = now.Add(grace)
}

// refute is called when memberlist has heard from a member.
func (d *deaths) refute(name string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.held, name)
}

// tick is to be called tickInterval after the last call.
func (d *deaths) tick(now time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.stalls = d.stallsAt(now)
	d.tickedAt = now
	for name, until := range d.held {
		if now.After(until) {
			delete(d.held, name)
			d.members.SetGone(name)
		}
	}
}

// tickLoop never waits for the network, so only a lack of CPU makes it late.
func (n *Node) tickLoop(ctx context.Context) {
	for {
		n.backlog.Load().Prune(maxBacklog)
		n.deaths.tick(time.Now())
		if !loop.Sleep(ctx, tickInterval) {
			return
		}
	}
}
