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

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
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
	// firstRead is how many bytes arrive before a flow counts as started: one TLS record.
	firstRead = 16 << 10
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

// Flow is one transfer.
type Flow struct {
	Links []*Link
	// From is nil for a source that has all the bytes.
	From, Into *Buffer
	// Range is the bytes to bring. The zero value stands for all from the first that Into lacks.
	Range schedule.Range
	// Delay is how far Into stays behind From.
	Delay  time.Duration
	Meters []*Meter
	// Started, if set, is called when the first bytes have arrived, and Done when the last have.
	Started, Done func()

	open, started bool
	opened, since float64 // in seconds
	offset, rate  float64

	// These belong to the present plan. From has the bytes up to available, and parent brings it the next ones.
	available        float64
	parent           *Flow
	settled          bool
	readers, sibling *Flow // the first flow whose parent this is, and the next that has the same parent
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

// Open starts a flow.
func (n *Network) Open(f *Flow) {
	f.Links = slices.DeleteFunc(f.Links, func(l *Link) bool { return l == nil })
	f.open = true
	f.opened = n.now()
	f.since = n.now()
	if f.Range == (schedule.Range{}) {
		f.Range = schedule.Range{Start: n.Offset(f.Into), End: f.Into.Size}
	}
	f.offset = float64(f.Range.Start)
	f.Into.fillers = append(f.Into.fillers, f)
	n.flows = append(n.flows, f)
	n.Changed()
}

// Close ends a flow, which may be nil or closed. Its buffer keeps what has arrived.
func (n *Network) Close(f *Flow) {
	if f != nil && f.open {
		f.advance(n.now())
		f.open = false
		f.rate = 0
		f.Into.have.Add(schedule.Range{Start: f.Range.Start, End: int64(f.offset)})
		f.Into.fillers = slices.DeleteFunc(f.Into.fillers, func(other *Flow) bool { return other == f })
		n.Changed()
	}
}

// SetEnd moves the end of an open flow's range.
func (n *Network) SetEnd(f *Flow, end int64) {
	if f.open && end != f.Range.End {
		f.advance(n.now())
		f.Range.End = end
		n.Changed()
	}
}

// Reached is the first byte that a flow has not brought.
func (n *Network) Reached(f *Flow) int64 { return int64(f.offsetAt(n.now())) }

// Offset is the first byte that a buffer lacks.
func (n *Network) Offset(b *Buffer) int64 {
	end, _ := b.run(0, n.now())
	return int64(end)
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

func (f *Flow) offsetAt(now float64) float64 { return f.offset + f.pending(now) }

func (f *Flow) advance(now float64) { f.move(f.pending(now), now) }

func (f *Flow) move(bytes, now float64) {
	if bytes > 0 && bytes >= f.remaining() {
		f.offset = float64(f.Range.End)
		f.Into.filledAt = now
	} else {
		f.offset += bytes
	}
	f.since = now
	for _, meter := range f.Meters {
		meter.bytes += bytes
	}
}

func (f *Flow) remaining() float64 { return max(float64(f.Range.End)-f.offset, 0) }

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
	}
	for _, f := range n.flows {
		if f.From == nil {
			continue
		}
		f.available, f.parent = f.From.run(f.offset, now)
		if f.available < float64(f.Range.End) {
			limit = maxChainedHorizon
		} else {
			f.parent = nil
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
		if f.Started != nil && !f.started && f.rate*n.horizon.Seconds() >= 1 {
			f.started = true
			n.clock.After(time.Duration(min(firstRead/f.rate, n.horizon.Seconds())*float64(time.Second)), f.Started)
		}
		if takes := f.secondsTo(f.Range.End); takes <= n.horizon.Seconds() {
			end := f.Range.End
			n.clock.After(time.Duration(takes*float64(time.Second)), func() {
				if f.open && n.plan == plan && f.Range.End == end {
					n.finish(f)
				}
			})
		}
	}
	n.alarm.By(n.clock, n.planned+n.horizon, n.replan)
}

// secondsTo returns how long the flow needs to reach an offset at its present rate.
func (f *Flow) secondsTo(offset int64) float64 {
	switch {
	case f.offset >= float64(offset):
		return 0
	case f.rate == 0:
		return math.Inf(1)
	default:
		return (float64(offset) - f.offset) / f.rate
	}
}

func (n *Network) finish(f *Flow) {
	f.move(f.remaining(), n.now())
	n.Close(f)
	f.Done()
}
