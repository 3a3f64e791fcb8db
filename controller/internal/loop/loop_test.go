package loop

import (
	"context"
	"errors"
	"log/slog"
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

func TestAFailedKeyIsRetriedWithBackoffUntilItSucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		queue := NewQueue(Backoff{Initial: time.Second, Max: time.Minute})
		queue.Add("key")
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		began := time.Now()
		var attempts []time.Duration
		Process(ctx, queue, slog.New(slog.DiscardHandler), "key", func(context.Context, string) error {
			attempts = append(attempts, time.Since(began)/time.Second)
			if len(attempts) < 4 {
				return errors.New("not yet")
			}
			return nil
		})
		assert.Equal(t, []time.Duration{0, 1, 3, 7}, attempts)
		assert.True(t, queue.ShuttingDown())
	})
}
