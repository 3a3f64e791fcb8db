// Package linkspeed finds out whether this peer's link is much slower than the others'.
//
// Neither end of a slow transfer can tell by itself which of them is the cause. So the two compare what they have
// received lately: the end that has just been far faster is not the cause. The package does no I/O and has no clock.
package linkspeed

import (
	"sync"
	"time"
)

const (
	// Throughput is measured over intervals of this length, and remembered for ten seconds.
	interval  = 250 * time.Millisecond
	intervals = 40
	// slowFactor is how many times slower than another a link must be to count as slow.
	slowFactor = 4
	// findingLifetime is how long a link is reported as slow if nothing confirms or refutes that.
	findingLifetime = 5 * time.Minute
)

// Direction is that of a transfer, as this peer sees it.
type Direction int

// The directions.
const (
	Receiving Direction = iota
	Sending
	directions
)

// Load describes the last ten seconds at one end of a transfer.
type Load struct {
	// Peak is the highest rate at which the peer has received, in bytes a second. Sending is
	// not measured, because socket buffers take megabytes at once whatever the link's speed.
	Peak int64 `cbor:"Peak"`
	// Transfers is the highest number that have shared the link in this transfer's direction.
	Transfers int64 `cbor:"Transfers"`
}

// Finding is the evidence that this peer's link is slow.
type Finding struct {
	// Peer is the other end of the transfer, and PeerRate is its Load.Peak.
	Peer     string
	PeerRate int64
	// Rate is that of the transfer, in bytes a second.
	Rate int64
}

type measurement struct {
	start     time.Time
	received  int64
	transfers [directions]int64
}

// Meter measures one peer's link. The zero value is ready, and is safe for concurrent use.
type Meter struct {
	mu           sync.Mutex
	measurements [intervals]measurement
	open         [directions]int64

	finding Finding
	foundAt time.Time
	// refutedAbove is the throughput that shows the finding to be wrong or past.
	refutedAbove int64
}

func (m *Meter) current(now time.Time) *measurement {
	start := now.Truncate(interval)
	current := &m.measurements[start.UnixNano()/int64(interval)%intervals]
	if !current.start.Equal(start) {
		*current = measurement{start: start}
	}
	return current
}

// Opened notes that a transfer has begun.
func (m *Meter) Opened(direction Direction) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.open[direction]++
}

// Closed notes that a transfer has ended.
func (m *Meter) Closed(now time.Time, direction Direction) {
	m.mu.Lock()
	defer m.mu.Unlock()
	current := m.current(now)
	current.transfers[direction] = max(current.transfers[direction], m.open[direction])
	m.open[direction]--
}

// Received counts bytes from any source.
func (m *Meter) Received(now time.Time, bytes int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	current := m.current(now)
	current.received += int64(bytes)
	if current.rate() > m.refutedAbove {
		m.foundAt = time.Time{}
	}
}

func (m measurement) rate() int64 { return m.received * int64(time.Second/interval) }

// Load describes this end of a transfer.
func (m *Meter) Load(now time.Time, direction Direction) Load {
	m.mu.Lock()
	defer m.mu.Unlock()
	load := Load{Transfers: m.open[direction]}
	for _, past := range m.measurements {
		if now.Sub(past.start) <= intervals*interval {
			load.Peak = max(load.Peak, past.rate())
			load.Transfers = max(load.Transfers, past.transfers[direction])
		}
	}
	return load
}

// Compare judges a transfer that ran at this rate although its sender had more bytes.
func (m *Meter) Compare(now time.Time, peer string, rate int64, own, theirs Load) {
	// Transfers share a link about equally, so the one that set this rate carries at most this much.
	bottleneck := rate * max(own.Transfers, theirs.Transfers, 1)
	fast := slowFactor * bottleneck
	if theirs.Peak <= fast || own.Peak > fast || theirs.Peak <= slowFactor*own.Peak {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.finding = Finding{Peer: peer, PeerRate: theirs.Peak, Rate: rate}
	m.foundAt = now
	m.refutedAbove = max(fast, theirs.Peak/slowFactor)
}

// Slow reports whether this peer's link has lately been found slow.
func (m *Meter) Slow(now time.Time) (Finding, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.finding, now.Sub(m.foundAt) < findingLifetime
}
