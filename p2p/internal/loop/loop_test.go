package loop

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestWorkRunsAtOnceAtEachIntervalAndWhenWoken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 150*time.Second)
		defer cancel()
		wake := make(chan struct{}, 1)
		time.AfterFunc(time.Second, func() { Wake(wake) })
		start := time.Now()
		var runs []time.Duration
		Every(ctx, time.Minute, func() <-chan struct{} {
			runs = append(runs, time.Since(start))
			return wake
		})
		assert.Equal(t, []time.Duration{0, time.Second, time.Minute, 2 * time.Minute}, runs)
	})
}
