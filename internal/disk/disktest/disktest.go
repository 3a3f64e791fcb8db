// Package disktest makes a disk slow, frozen or hung for whatever uses it through a disk.Monitor. It works in a synctest bubble.
package disktest

import (
	"math"
	"sync"
	"testing"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
)

const forever = time.Duration(math.MaxInt64)

// Disk starts out healthy. It is safe for concurrent use.
type Disk struct {
	*disk.Monitor

	mu      sync.Mutex
	delays  map[disk.Access]time.Duration
	changed chan struct{}
}

// New returns a Disk that recovers when the test ends.
func New(tb testing.TB) *Disk {
	d := &Disk{changed: make(chan struct{})}
	d.Monitor = disk.NewDelayedMonitor(d.wait)
	tb.Cleanup(d.Recover)
	return d
}

// Freeze blocks writes and not reads, as fsfreeze does.
func (d *Disk) Freeze() { d.set(0, forever) }

// Hang blocks reads and writes, as a lost network volume does.
func (d *Disk) Hang() { d.set(forever, forever) }

// Delay makes each read and write take this long.
func (d *Disk) Delay(each time.Duration) { d.set(each, each) }

// Recover lets the blocked operations finish, and ends any delay.
func (d *Disk) Recover() { d.set(0, 0) }

func (d *Disk) set(read, write time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.delays = map[disk.Access]time.Duration{disk.Read: read, disk.Write: write}
	close(d.changed)
	d.changed = make(chan struct{})
}

func (d *Disk) wait(access disk.Access) {
	for {
		d.mu.Lock()
		delay, changed := d.delays[access], d.changed
		d.mu.Unlock()
		if delay == 0 {
			return
		}
		var elapsed <-chan time.Time
		if delay != forever {
			elapsed = time.After(delay)
		}
		select {
		case <-elapsed:
			return
		case <-changed:
		}
	}
}
