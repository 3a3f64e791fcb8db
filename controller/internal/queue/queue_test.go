package queue

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

func TestAFailedKeyIsRetriedWithBackoffUntilItSucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		queue := New(loop.Backoff{Initial: time.Second, Max: time.Minute})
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
