//go:build e2e && linux

package chaos

import (
	"slices"
	"sync"
	"time"
)

// condition is what a fault does to its subject, as far as the promises care.
type condition int

const (
	// down is a peer that is dead or frozen. It owes its clients nothing.
	down condition = iota
	// cutOff is a peer on the far side of a partition from upstream and most peers.
	cutOff
	// unsound is a peer with a damaged directory, or a disk that is full, slow or frozen. It owes its
	// clients everything, but its replicas cannot be counted on.
	unsound
	// badNetwork is a peer behind a slow link, or a firewall that may keep it from reading other peers.
	badNetwork
	// noRoute is a peer that reaches the other peers, but not upstream.
	noRoute
	// failing is upstream.
	failing
)

const anybody = ""

type period struct {
	condition condition
	subject   string
	ended     time.Time // zero while it lasts
}

// timeline remembers the faults, so that a finished pull can be judged by what happened during it.
type timeline struct {
	mu      sync.Mutex
	periods []*period
}

func (l *timeline) begin(c condition, subject string) (end func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := &period{condition: c, subject: subject}
	l.periods = append(l.periods, s)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		s.ended = time.Now()
	}
}

// was reports whether the subject has been in one of the conditions at any moment since then.
func (l *timeline) was(since time.Time, subject string, conditions ...condition) bool {
	return l.any(func(s *period) bool {
		return slices.Contains(conditions, s.condition) && (subject == anybody || s.subject == subject) &&
			(s.ended.IsZero() || s.ended.After(since))
	})
}

func (l *timeline) any(matches func(*period) bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(l.periods, matches)
}
