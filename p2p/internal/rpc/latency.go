package rpc

import (
	"math"
	"sync"
	"time"
)

const (
	latencyHalfLife = 2 * time.Second
	// A timeout is extended to latencyMargin times the recent latency, but to no more than maxExtension times itself.
	latencyMargin = 4
	maxExtension  = 5
	// Only calls with a timeout under quickCall are measured. The others may be slow because of the work that they ask for.
	quickCall = time.Second
)

// latency extends the timeouts of calls while the successful ones are slow. On a congested
// link or a busy machine, suspecting peers that are running would cause duplicate downloads.
type latency struct {
	mu      sync.Mutex
	slowest time.Duration
	at      time.Time
}

// recent is the duration of the slowest call, decayed by its age.
func (l *latency) recent(now time.Time) time.Duration {
	return time.Duration(float64(l.slowest) * math.Exp2(-now.Sub(l.at).Seconds()/latencyHalfLife.Seconds()))
}

func (l *latency) record(now time.Time, took, timeout time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if timeout < quickCall && took > l.recent(now) {
		l.slowest = took
		l.at = now
	}
}

func (l *latency) extend(now time.Time, timeout time.Duration) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return min(max(timeout, latencyMargin*l.recent(now)), maxExtension*timeout)
}
