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

// stalls measures how late this process has lately been in running, for lack of CPU or because it was paused.
type stalls struct {
	mu       sync.Mutex
	tickedAt time.Time
	total    time.Duration // as of tickedAt
}

// recent includes a stall that has not ended in a tick yet, because memberlist's timers may be the first to run after it.
func (s *stalls) recent(now time.Time) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tickedAt.IsZero() {
		return 0
	}
	elapsed := now.Sub(s.tickedAt)
	total := time.Duration(float64(s.total) * math.Exp2(-elapsed.Seconds()/stallHalfLife.Seconds()))
	if late := elapsed - tickInterval; late > minStall {
		total += late
	}
	return total
}

// tick is to be called tickInterval after the last call.
func (s *stalls) tick(now time.Time) {
	total := s.recent(now)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.total = total
	s.tickedAt = now
}

// deaths passes memberlist's verdicts to the member list. A process that stalls misses acks and refutations
// that were sent in time. If it believed its verdicts, it would add repairs and joins to its load, and miss more.
// So after stalls a member is only suspect for a while, in which it can still refute its death.
type deaths struct {
	members *membership.List
	stalls  *stalls

	mu   sync.Mutex
	held map[string]time.Time // by name, until when
}

func newDeaths(members *membership.List, stalls *stalls) *deaths {
	return &deaths{members: members, stalls: stalls, held: map[string]time.Time{}}
}

// declare is called when memberlist has lost a member.
func (d *deaths) declare(name string, now time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	grace := min(maxGrace, gracePerStall*d.stalls.recent(now))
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

// release passes on the deaths whose grace has ended.
func (d *deaths) release(now time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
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
		n.deaths.release(time.Now())
		n.transport.stalls.tick(time.Now())
		if !loop.Sleep(ctx, tickInterval) {
			return
		}
	}
}
