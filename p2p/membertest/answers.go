//go:build e2e

package membertest

import (
	"sync"
	"time"
)

// Answer is how the real peer answered one call.
type Answer struct {
	Method string
	// Took includes the dial and the handshake, if the call needed them.
	Took time.Duration
	// Busy means that the peer told the caller to try again later. Err is nil then.
	Busy bool
	Err  error
}

type answerLog struct {
	mu      sync.Mutex
	answers []Answer
}

func (l *answerLog) add(answer Answer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.answers = append(l.answers, answer)
}

// TakeAnswers returns the answers since it was last called.
func (m *Mesh) TakeAnswers() []Answer {
	m.answers.mu.Lock()
	defer m.answers.mu.Unlock()
	taken := m.answers.answers
	m.answers.answers = nil
	return taken
}
