package disk

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func taking(d time.Duration) func() error {
	return func() error {
		time.Sleep(d)
		return nil
	}
}

func TestALargeFileGetsMoreTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMonitor()
		var syncing sync.WaitGroup
		syncing.Go(func() { _ = m.DoLarge(1<<30, taking(2*time.Minute)) })
		time.Sleep(time.Minute)
		assert.False(t, m.Stalled())
		time.Sleep(10 * time.Second)
		assert.True(t, m.Stalled())
		syncing.Wait()
		assert.False(t, m.Stalled())
	})
}

func TestADiskIsSlowAfterLongOrFrequentStalls(t *testing.T) {
	for name, tc := range map[string]struct {
		each, pause    time.Duration
		rounds, atOnce int
		slow           bool
	}{
		"no stall":             {each: 900 * time.Millisecond, rounds: 20, atOnce: 1},
		"one short stall":      {each: 2 * time.Second, rounds: 1, atOnce: 10},
		"short and far apart":  {each: 2 * time.Second, pause: time.Minute, rounds: 10, atOnce: 1},
		"short and successive": {each: 2 * time.Second, rounds: 3, atOnce: 1, slow: true},
		"one long stall":       {each: time.Minute, rounds: 1, atOnce: 1, slow: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := NewMonitor()
				for range tc.rounds {
					time.Sleep(tc.pause)
					var writing sync.WaitGroup
					for range tc.atOnce {
						writing.Go(func() { _ = m.Do(Write, taking(tc.each)) })
					}
					writing.Wait()
				}
				assert.Equal(t, tc.slow, m.Slow())
				time.Sleep(stallMemory + time.Second)
				assert.False(t, m.Slow())
			})
		})
	}
}

func TestAStallCountsFromItsOldestOperation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMonitor()
		var writing sync.WaitGroup
		writing.Go(func() { _ = m.Do(Write, taking(10*time.Second)) })
		time.Sleep(8 * time.Second)
		_ = m.Do(Write, taking(1500*time.Millisecond))
		writing.Wait()
		assert.True(t, m.Slow())
	})
}

func TestAHungDiskTiesUpABoundedNumberOfReads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMonitor()
		recovered := make(chan struct{})
		var started, discarded atomic.Int64
		read := func() (int64, error) {
			started.Add(1)
			<-recovered
			return 1, nil
		}
		for range 3 * maxReads {
			_, err := TryRead(m, read, func(n int64) { discarded.Add(n) })
			assert.ErrorIs(t, err, ErrStalled)
		}
		close(recovered)
		synctest.Wait()
		assert.EqualValues(t, maxReads, started.Load())
		assert.EqualValues(t, maxReads, discarded.Load())
		_, err := TryRead(m, read, nil)
		assert.NoError(t, err)
	})
}

func TestAwaitWaitsAsLongAsTheDiskKeepsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMonitor()
		start := time.Now()
		m.Await(func() { _ = m.DoLarge(1<<30, taking(5*time.Second)) })
		assert.Equal(t, 5*time.Second, time.Since(start))

		start = time.Now()
		m.Await(func() { _ = m.Do(Write, taking(5*time.Second)) })
		assert.Equal(t, stallAfter, time.Since(start))
		time.Sleep(5 * time.Second)
	})
}
