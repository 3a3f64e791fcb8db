// Package flow simulates transfers as continuous flows of bytes. Flows share links with max-min
// fairness. A flow that reads a buffer which is still filling stays a fixed delay behind it.
//
// Rates are planned for a short time ahead (the horizon) and planned again after any change. A change
// takes effect within one quantum: a millisecond, or more when there are thousands of flows.
package flow

import (
	"math"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/sim/internal/clock"
)

const (
	minQuantum     = time.Millisecond
	quantumPerFlow = time.Microsecond
	// Among many flows, the quantum may grow to one part in agePerQuantum of their mean age.
	agePerQuantum = 500
	// Coordinators compare the offsets that a chain's members report, so with chains the horizon stays short.
	maxChainedHorizon = 200 * time.Millisecond
	maxHorizon        = time.Hour
)

// Link is a capacity in one direction.
type Link struct {
	// Rate is in bytes a second. Call Network.Changed after setting it.
	Rate float64

	plan    uint64
	left    float64
	waiting int
	flows   []*Flow
}

// NewLink returns a link of the given rate. For a rate of 0 it returns nil, which is an unlimited link.
func NewLink(rate float64) *Link {
	if rate == 0 {
		return nil
	}
	return &Link{Rate: rate}
}

// Meter counts the bytes that some flows move.
type Meter struct{ bytes float64 }

// Buffer is a blob that is arriving. One flow at a time fills it.
type Buffer struct {
	Size int64

	offset float64
	filler *Flow
	// fullAt is when the last byte came, in seconds.
	fullAt float64
}

func (b *Buffer) full() bool { return b.offset >= float64(b.Size) }

// Flow is one transfer.
type Flow struct {
	Links []*Link
	// From is nil for a source that has all the bytes.
	From, Into *Buffer
	// Delay is how far Into stays behind From.
	Delay  time.Duration
	Meters []*Meter
	// Done is called when Into is full.
	Done func()

	open             bool
	opened, since    float64 // in seconds
	rate             float64
	settled          bool
	readers, sibling *Flow // the first flow that reads Into, and the next that reads From
}

// Network runs flows on a simulated clock. It is not safe for concurrent use.
type Network struct {
	clock *clock.Clock
	// Cycles counts the plans in which flows read from each other in a ring.
	Cycles int

	flows            []*Flow
	alarm            clock.Alarm
	plan             uint64
	planned, quantum time.Duration
	horizon          time.Duration
	changed          bool
	sharing
}

// New returns an idle network.
func New(c *clock.Clock) *Network { return &Network{clock: c} }

func (n *Network) now() float64 { return n.clock.Now().Seconds() }

// Open starts a flow, at the offset that its buffer has reached.
func (n *Network) Open(f *Flow) {
	f.Links = slices.DeleteFunc(f.Links, func(l *Link) bool { return l == nil })
	f.open = true
	f.opened = n.now()
	f.since = n.now()
	f.Into.filler = f
	n.flows = append(n.flows, f)
	n.Changed()
}

// Close ends a flow, which may be nil or closed. Its buffer keeps what has arrived.
func (n *Network) Close(f *Flow) {
	if f != nil && f.open {
		f.advance(n.now())
		f.open = false
		f.Into.filler = nil
		n.Changed()
	}
}

// Offset is how many bytes have arrived.
func (n *Network) Offset(b *Buffer) int64 {
	if b.filler != nil {
		return int64(b.offset + b.filler.pending(n.now()))
	}
	return int64(b.offset)
}

// Read is how many bytes a meter's flows have moved.
func (n *Network) Read(m *Meter) int64 {
	bytes := m.bytes
	for _, f := range n.flows {
		if f.open && slices.Contains(f.Meters, m) {
			bytes += f.pending(n.now())
		}
	}
	return int64(math.Round(bytes))
}

// Changed schedules a new plan of the rates.
func (n *Network) Changed() {
	n.changed = true
	n.alarm.By(n.clock, n.planned+n.quantum, n.replan)
}

func (f *Flow) pending(now float64) float64 { return min(f.rate*(now-f.since), f.remaining()) }

func (f *Flow) advance(now float64) { f.move(f.pending(now), now) }

func (f *Flow) move(bytes, now float64) {
	if bytes > 0 && bytes >= f.remaining() {
		f.Into.offset = float64(f.Into.Size)
		f.Into.fullAt = now
	} else {
		f.Into.offset += bytes
	}
	f.since = now
	for _, meter := range f.Meters {
		meter.bytes += bytes
	}
}

func (f *Flow) remaining() float64 { return float64(f.Into.Size) - f.Into.offset }

func (f *Flow) parent() *Flow {
	if f.From == nil {
		return nil
	}
	return f.From.filler
}

func (n *Network) replan() {
	now := n.now()
	n.flows = slices.DeleteFunc(n.flows, func(f *Flow) bool { return !f.open })
	n.plan++
	n.planned = n.clock.Now()
	var ages float64
	limit := maxHorizon
	for _, f := range n.flows {
		f.advance(now)
		f.readers = nil
		f.settled = false
		ages = ages + now - f.opened
		if f.From != nil && !f.From.full() {
			limit = maxChainedHorizon
		}
	}
	n.quantum = 0
	if len(n.flows) == 0 {
		return
	}
	age := ages / float64(len(n.flows))
	crowd := time.Duration(len(n.flows)) * quantumPerFlow
	n.quantum = max(minQuantum, crowd, min(time.Duration(age*float64(crowd)), time.Duration(age*float64(time.Second)/agePerQuantum)))
	if n.changed {
		n.horizon = n.quantum
		n.changed = false
	}
	n.horizon = max(n.quantum, min(2*n.horizon, limit))
	if !n.share(n.flows, n.plan, now, n.horizon.Seconds()) {
		n.Cycles++
	}
	plan := n.plan
	for _, f := range n.flows {
		if takes := f.secondsLeft(); takes <= n.horizon.Seconds() {
			n.clock.After(time.Duration(takes*float64(time.Second)), func() {
				if f.open && n.plan == plan {
					n.finish(f)
				}
			})
		}
	}
	n.alarm.By(n.clock, n.planned+n.horizon, n.replan)
}

// secondsLeft returns how long the flow needs to finish at its present rate.
func (f *Flow) secondsLeft() float64 {
	switch {
	case f.Into.full():
		return 0
	case f.rate == 0:
		return math.Inf(1)
	default:
		return f.remaining() / f.rate
	}
}

func (n *Network) finish(f *Flow) {
	f.move(f.remaining(), n.now())
	n.Close(f)
	f.Done()
}
