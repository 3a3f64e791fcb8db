// Package clock simulates time with a queue of events, which run in a repeatable order.
package clock

import (
	"container/heap"
	"time"
)

// Clock starts at zero. It is not safe for concurrent use.
type Clock struct {
	now    time.Duration
	queue  queue
	serial uint64
}

type event struct {
	at     time.Duration
	serial uint64
	do     func()
}

type queue []*event

func (q queue) Len() int      { return len(q) }
func (q queue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *queue) Push(e any)   { *q = append(*q, e.(*event)) }

func (q queue) Less(i, j int) bool {
	return q[i].at < q[j].at || q[i].at == q[j].at && q[i].serial < q[j].serial
}

func (q *queue) Pop() any {
	last := len(*q) - 1
	e := (*q)[last]
	(*q)[last] = nil
	*q = (*q)[:last]
	return e
}

// Now is the time since the start.
func (c *Clock) Now() time.Duration { return c.now }

// Time returns Now as a date, which is what the rule packages take.
func (c *Clock) Time() time.Time { return time.Unix(1e9, 0).Add(c.now) }

// At schedules do for a time, or for now if that time has passed. Events at the same time run in the order they were scheduled.
func (c *Clock) At(at time.Duration, do func()) {
	c.serial++
	heap.Push(&c.queue, &event{max(at, c.now), c.serial, do})
}

// After schedules do for delay from now.
func (c *Clock) After(delay time.Duration, do func()) { c.At(c.now+delay, do) }

// Step advances to the next event and runs it. It returns false if no event is due by limit.
func (c *Clock) Step(limit time.Duration) bool {
	if len(c.queue) == 0 || c.queue[0].at > limit {
		return false
	}
	e := heap.Pop(&c.queue).(*event)
	c.now = e.at
	e.do()
	return true
}

// Alarm merges many requests to wake up into one event, at the earliest time requested.
type Alarm struct {
	at  time.Duration
	set bool
}

// By schedules ring for at, unless the alarm is already set for that time or an earlier one.
func (a *Alarm) By(c *Clock, at time.Duration, ring func()) {
	at = max(at, c.now)
	if a.set && a.at <= at {
		return
	}
	a.at = at
	a.set = true
	c.At(at, func() {
		if a.set && a.at == at {
			a.set = false
			ring()
		}
	})
}
