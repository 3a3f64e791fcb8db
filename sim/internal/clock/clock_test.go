package clock

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func runUntil(c *Clock, limit time.Duration) {
	for c.Step(limit) {
	}
}

func TestEventsRunByTimeAndThenInTheOrderScheduled(t *testing.T) {
	var c Clock
	var order string
	note := func(name string) func() { return func() { order += name } }
	c.At(2*time.Second, note("e"))
	c.At(time.Second, func() {
		order += "a"
		c.At(0, note("d")) // a time in the past means now
		c.After(5*time.Second, note("f"))
	})
	c.At(time.Second, note("b"))
	c.At(time.Second, note("c"))

	runUntil(&c, time.Second)
	assert.Equal(t, "abcd", order)
	assert.Equal(t, time.Second, c.Now(), "time never goes back")

	runUntil(&c, time.Hour)
	assert.Equal(t, "abcdef", order)
	assert.Equal(t, 6*time.Second, c.Now(), "time stops at the last event, not at the limit")
}

func TestAnAlarmRingsOnceAtTheEarliestTimeAndCanBeSetAgain(t *testing.T) {
	var c Clock
	var alarm Alarm
	var rang []time.Duration
	ring := func() { rang = append(rang, c.Now()) }
	for _, at := range []time.Duration{5, 3, 3, 9} {
		alarm.By(&c, at, ring)
	}
	runUntil(&c, 4)
	alarm.By(&c, 7, ring)
	runUntil(&c, time.Hour)
	assert.Equal(t, []time.Duration{3, 7}, rang)
}
