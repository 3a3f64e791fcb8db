// Package disk notices when a disk stops answering, and lets callers give up on it.
//
// A file system call cannot be cancelled. A caller that must not hang therefore leaves the call to another goroutine.
package disk

import (
	"sync"
	"time"
)

const (
	// stallAfter is how long an operation may take on a healthy disk.
	stallAfter = time.Second
	// slowestRate, in bytes a second, gives more time to an operation on a large file.
	slowestRate = 16 << 20
	// A disk is slow once its stalls add up to slowAfter, and until it has had none for stallMemory.
	slowAfter   = 3 * time.Second
	stallMemory = 15 * time.Second
)

// Access tells reads from writes, because a frozen file system can still be read.
type Access uint8

// The kinds of access.
const (
	Read Access = iota
	Write
)

type operation struct {
	access Access
	due    time.Time
}

// Monitor times the operations on one disk. It is safe for concurrent use.
type Monitor struct {
	before func(Access)
	// reads has a slot for each goroutine that TryRead has started.
	reads chan struct{}

	mu      sync.Mutex
	pending map[*operation]struct{}
	// stalledFor is the total length of the recent stalls that have ended, the last of them at stallEnded.
	stalledFor time.Duration
	stallEnded time.Time
}

// NewMonitor returns the Monitor of a real disk.
func NewMonitor() *Monitor { return NewDelayedMonitor(func(Access) {}) }

// NewDelayedMonitor returns a Monitor that calls before at the start of each operation, which lets tests simulate a slow disk.
func NewDelayedMonitor(before func(Access)) *Monitor {
	return &Monitor{before: before, reads: make(chan struct{}, maxReads), pending: map[*operation]struct{}{}}
}

// Do runs an operation that a healthy disk finishes at once, and waits however long it takes.
func (m *Monitor) Do(access Access, run func() error) error { return m.time(access, stallAfter, run) }

// DoLarge is Do for a write that takes longer the more bytes it concerns, such as an fsync or an unlink.
func (m *Monitor) DoLarge(bytes int64, run func() error) error {
	return m.time(Write, stallAfter+time.Duration(bytes/slowestRate)*time.Second, run)
}

func (m *Monitor) time(access Access, allowed time.Duration, run func() error) error {
	op := &operation{access: access, due: time.Now().Add(allowed)}
	m.mu.Lock()
	m.pending[op] = struct{}{}
	m.mu.Unlock()
	defer m.finish(op)
	m.before(access)
	return run()
}

func (m *Monitor) finish(op *operation) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	if !now.Before(op.due) {
		m.stalledFor = m.stalledForLocked(now)
		m.stallEnded = now
	}
	delete(m.pending, op)
}

// stalledForLocked adds the present stall, if there is one, to the recent ones. Time that they share counts once.
func (m *Monitor) stalledForLocked(now time.Time) time.Duration {
	since := now
	for op := range m.pending {
		if op.due.Before(since) {
			since = op.due
		}
	}
	if since.Sub(m.stallEnded) > stallMemory {
		return now.Sub(since)
	}
	return m.stalledFor + min(now.Sub(since), now.Sub(m.stallEnded))
}

// Stalled reports whether some operation is taking longer than it would on a healthy disk.
func (m *Monitor) Stalled() bool { return m.stalled(Read) || m.stalled(Write) }

func (m *Monitor) stalled(access Access) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	for op := range m.pending {
		if op.access == access && !now.Before(op.due) {
			return true
		}
	}
	return false
}

// Slow reports whether the disk has lately stalled for long or often. Unlike Stalled it ignores one short stall, and does not flap.
func (m *Monitor) Slow() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stalledForLocked(time.Now()) >= slowAfter
}
