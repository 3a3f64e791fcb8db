package disk

import (
	"errors"
	"time"
)

const (
	// maxReads bounds the threads and buffers that a hung disk can tie up.
	maxReads = 64
	// shortWait is the time that a read gets while another has stalled. It is enough for one from the page cache.
	shortWait = 100 * time.Millisecond
)

// ErrStalled means that the caller gave up on a read.
var ErrStalled = errors.New("a read is taking too long")

// TryRead runs read on another goroutine, and fails with ErrStalled if the disk does not answer in time.
// read may then still be running, and discard is given its result if it succeeds after all.
func TryRead[T any](m *Monitor, read func() (T, error), discard func(T)) (T, error) {
	var none T
	wait := stallAfter
	if m.stalled(Read) {
		wait = shortWait
	}
	timeout := time.NewTimer(wait)
	defer timeout.Stop()
	select {
	case m.reads <- struct{}{}:
	case <-timeout.C:
		return none, ErrStalled
	}
	var value T
	done := make(chan error)
	abandoned := make(chan struct{})
	go func() {
		defer func() { <-m.reads }()
		err := m.Do(Read, func() (err error) {
			value, err = read()
			return err
		})
		select {
		case done <- err:
		case <-abandoned:
			if err == nil {
				discard(value)
			}
		}
	}()
	select {
	case err := <-done:
		return value, err
	case <-timeout.C:
		close(abandoned)
		return none, ErrStalled
	}
}

// Await runs work on another goroutine, and returns when it is done or the disk has stalled. work must do its I/O through the Monitor.
// The caller bounds the goroutines that a hung disk can tie up, for example by not calling while the disk is Stalled.
func (m *Monitor) Await(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	for !m.Stalled() {
		select {
		case <-done:
			return
		case <-time.After(shortWait):
		}
	}
}
