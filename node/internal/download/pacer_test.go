package download

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

func TestTheCapOnRegistriesLeavesCopiesBetweenPeersAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		seconds := func(p *pacer, l lane) float64 {
			began := time.Now()
			for range 101 { // the first is the burst
				p.wait(t.Context(), l, store.ChunkSize, nil)
			}
			return time.Since(began).Seconds()
		}
		capped, plain := newPacer(50*store.ChunkSize, store.ChunkSize), newPacer(50*store.ChunkSize, 0)
		assert.InDelta(t, 100, seconds(capped, capped.upstream), 0.1)
		assert.InDelta(t, 2, seconds(capped, capped.down), 0.1)
		assert.InDelta(t, 2, seconds(plain, plain.upstream), 0.1)
	})
}
