package manifestpool

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/manifest"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// tryAcquire returns nil if the caller has to wait.
func tryAcquire(t *testing.T, pool *Pool, repo, name string) *Slot {
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	slot, _ := pool.Acquire(ctx, ref.Repository{Path: repo}, record.Item{Digest: digest.FromString(name), Size: manifest.MaxSize})
	return slot
}

func TestCallersOfOneManifestTakeTurnsAndShareItWithinARepository(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := New()
		first := tryAcquire(t, pool, "a", "m")
		assert.Nil(t, tryAcquire(t, pool, "a", "m"))
		first.Body = []byte("body")
		first.EndTurn()
		assert.Equal(t, first.Body, tryAcquire(t, pool, "a", "m").Body)
		assert.Nil(t, tryAcquire(t, pool, "b", "m").Body)
	})
}

func TestAManifestWaitsForRoomUntilTheLastCallerOfAnotherHasReleasedIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := New()
		var callers []*Slot
		for _, name := range []string{"one", "one", "two"} {
			slot := tryAcquire(t, pool, "a", name)
			require.NotNil(t, slot)
			slot.EndTurn()
			callers = append(callers, slot)
		}
		callers[0].Release()
		assert.Nil(t, tryAcquire(t, pool, "a", "three"))
		callers[1].Release()
		assert.NotNil(t, tryAcquire(t, pool, "a", "three"))
		assert.Len(t, pool.slots, 2)
	})
}
