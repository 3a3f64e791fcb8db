package download

import (
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
)

func TestLayersStartInTheManifestsOrderHoweverTheyAreAskedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const layers = 5 * pacing.LayersAtOnce
		var queue turns
		begun, rounds := time.Now(), make([]int, layers)
		for _, position := range rand.New(rand.NewPCG(1, 0)).Perm(layers) {
			go func() {
				defer queue.take(t.Context(), "app", position, position < pacing.LayersAtOnce)()
				rounds[position] = int(time.Since(begun) / time.Second)
				time.Sleep(time.Second)
			}()
			time.Sleep(settleEach / 5)
		}
		time.Sleep(time.Minute)
		synctest.Wait()
		assert.Equal(t, slices.Sorted(slices.Values(slices.Repeat([]int{0, 1, 2, 3, 4}, pacing.LayersAtOnce))), rounds)
		assert.Empty(t, queue.queues)
	})
}

func TestALayerWaitsOnlyBrieflyForOnesThatNeverComeOrNeverEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var queue turns
		wait := func(image string, early bool) time.Duration {
			begun := time.Now()
			queue.take(t.Context(), image, 20, early)
			return time.Since(begun)
		}
		for range pacing.LayersAtOnce {
			assert.Equal(t, settleEach, wait("app", false))
		}
		assert.Zero(t, wait("another", true))
		assert.Equal(t, maxTurnWait, wait("app", true))
	})
}
