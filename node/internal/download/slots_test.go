package download

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

func TestLayersPastTheLimitWaitForASlotAndHoldUpNoOtherSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sources, err := lru.New[string, *slots](rememberedSources)
		require.NoError(t, err)
		e := &Engine{slots: sources}
		layer := Request{Repo: ref.Repository{Registry: "slow.example"}, Item: record.Item{Size: 1 << 20}}
		release := e.awaitSlot(t.Context(), layer)
		var started atomic.Int32
		for range 2 * slotsPerSource {
			go func() {
				e.awaitSlot(t.Context(), layer)
				started.Add(1)
			}()
		}
		synctest.Wait()
		assert.EqualValues(t, slotsPerSource-1, started.Load())

		began := time.Now()
		held, elsewhere, small := layer, layer, layer
		held.Holders = []string{"n1"}
		elsewhere.Repo.Registry = "other.example"
		small.Item.Size = 1 << 10
		for _, want := range []Request{held, elsewhere, small} {
			e.awaitSlot(t.Context(), want)
		}
		assert.Zero(t, time.Since(began))

		release()
		synctest.Wait()
		assert.EqualValues(t, slotsPerSource, started.Load())

		time.Sleep(3 * overflowAfter)
		synctest.Wait()
		assert.EqualValues(t, slotsPerSource+3, started.Load(), "downloads that hang let the others in one by one")
	})
}
