package memnet

import (
	"context"
	"sync"
	"time"
)

// monitor is a mutex with a condition whose wait can also end at a time. It allocates only while somebody waits.
type monitor struct {
	sync.Mutex
	changed chan struct{}
}

// update runs change with the lock held, and wakes all waiters.
func (m *monitor) update(change func()) {
	m.Lock()
	defer m.Unlock()
	change()
	m.broadcast()
}

// broadcast wakes all waiters. The caller holds the lock.
func (m *monitor) broadcast() {
	if m.changed != nil {
		close(m.changed)
		m.changed = nil
	}
}

// wait releases the lock until the next broadcast, until also is closed, or until the earliest of the times that is not zero.
func (m *monitor) wait(also <-chan struct{}, times ...time.Time) {
	if m.changed == nil {
		m.changed = make(chan struct{})
	}
	changed := m.changed
	m.Unlock()
	defer m.Lock()

	var earliest time.Time
	for _, t := range times {
		if !t.IsZero() && (earliest.IsZero() || t.Before(earliest)) {
			earliest = t
		}
	}
	var expired <-chan time.Time
	if !earliest.IsZero() {
		timer := time.NewTimer(time.Until(earliest))
		defer timer.Stop()
		expired = timer.C
	}
	select {
	case <-changed:
	case <-also:
	case <-expired:
	}
}

// reached reports whether t is set and is not in the future.
func reached(t time.Time) bool { return !t.IsZero() && !time.Now().Before(t) }

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func sleep(ctx context.Context, duration time.Duration) error {
	timer := time.NewTimer(duration)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err()
}
