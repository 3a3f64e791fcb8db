package loop

import (
	"context"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestBackoffDoublesUpToItsMaximum(t *testing.T) {
	backoff := Backoff{Initial: 15 * time.Second, Max: time.Minute}
	for retries, want := range map[int]float64{-1: 15, 0: 15, 1: 30, 2: 60, 3: 60, math.MaxInt: 60} {
		assert.Equal(t, want, backoff.Delay(retries).Seconds(), retries)
	}
}

func TestNotificationsBeforeAWaitCountAsOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		signal := NewSignal()
		signal.Notify()
		signal.Notify()
		began := time.Now()
		assert.True(t, signal.Wait(t.Context(), time.Minute))
		assert.Zero(t, time.Since(began))
		assert.True(t, signal.Wait(t.Context(), time.Minute))
		assert.Equal(t, time.Minute, time.Since(began))

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.False(t, Sleep(ctx, time.Hour))
	})
}

func TestWorkRunsAtOnceAtEachIntervalAndWhenWoken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 150*time.Second)
		defer cancel()
		wake := NewSignal()
		time.AfterFunc(time.Second, wake.Notify)
		start := time.Now()
		var runs []time.Duration
		Every(ctx, time.Minute, func() <-chan struct{} {
			runs = append(runs, time.Since(start))
			return wake
		})
		assert.Equal(t, []time.Duration{0, time.Second, time.Minute, 2 * time.Minute}, runs)
	})
}
