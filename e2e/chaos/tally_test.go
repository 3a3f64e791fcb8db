//go:build e2e && linux

package chaos

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

// tally counts what happened, for the run's end and its summary.
type tally struct {
	mu                     sync.Mutex
	faults                 map[string]int
	totalFaults            int
	owed, convergence      []time.Duration
	timed                  []time.Duration
	owedFailed             int
	excused, excusedFailed int
	violations             int
}

func (c *tally) locked(work func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	work()
}

func (c *tally) injected(kind string) {
	c.locked(func() {
		if c.faults == nil {
			c.faults = map[string]int{}
		}
		c.faults[kind]++
		c.totalFaults++
	})
}

func (c *tally) pulled(owed bool, err error, took time.Duration) {
	failed := 0
	if err != nil {
		failed = 1
	}
	c.locked(func() {
		if owed {
			c.owed, c.owedFailed = append(c.owed, took), c.owedFailed+failed
		} else {
			c.excused, c.excusedFailed = c.excused+1, c.excusedFailed+failed
		}
	})
}

func (c *tally) compared(took time.Duration) {
	c.locked(func() { c.timed = append(c.timed, took) })
}

func (c *tally) violated() { c.locked(func() { c.violations++ }) }
func (c *tally) converged(took time.Duration) {
	c.locked(func() { c.convergence = append(c.convergence, took) })
}
func (c *tally) faultCount() (n int)     { c.locked(func() { n = c.totalFaults }); return n }
func (c *tally) owedPulls() (n int)      { c.locked(func() { n = len(c.owed) }); return n }
func (c *tally) violationCount() (n int) { c.locked(func() { n = c.violations }); return n }

func (c *tally) summary() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var kinds []string
	for _, kind := range slices.Sorted(maps.Keys(c.faults)) {
		kinds = append(kinds, fmt.Sprintf("%s %d", kind, c.faults[kind]))
	}
	return fmt.Sprintf(`faults: %d (%s)
pulls that had to succeed: %d, of which %d failed; %s
of those, compared with a direct pull: %d; %s
pulls on a peer that was lost meanwhile or had no replica in reach: %d, of which %d failed
rounds: %d; from the last fault's end to all replicas: %s
broken promises: %d`,
		c.totalFaults, strings.Join(kinds, ", "), len(c.owed), c.owedFailed, percentiles(c.owed),
		len(c.timed), percentiles(c.timed),
		c.excused, c.excusedFailed, len(c.convergence), percentiles(c.convergence), c.violations)
}

func percentiles(samples []time.Duration) string {
	if len(samples) == 0 {
		return "no sample"
	}
	sorted := slices.Sorted(slices.Values(samples))
	at := func(percent int) time.Duration { return sorted[(len(sorted)-1)*percent/100].Round(time.Millisecond) }
	return fmt.Sprintf("median %v, 99th percentile %v, longest %v", at(50), at(99), at(100))
}
