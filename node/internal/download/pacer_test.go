package download

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

func TestTheCapOnRegistriesLeavesCopiesBetweenPeersAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		seconds := func(p *pacer, l lane) float64 {
			began := time.Now()
			for range 101 { // the first is the burst
				p.wait(t.Context(), l, "", store.ChunkSize, nil)
			}
			return time.Since(began).Seconds()
		}
		capped, plain := newPacer(50*store.ChunkSize, store.ChunkSize), newPacer(50*store.ChunkSize, 0)
		assert.InDelta(t, 100, seconds(capped, capped.upstream), 0.1)
		assert.InDelta(t, 2, seconds(capped, capped.down), 0.1)
		assert.InDelta(t, 2, seconds(plain, plain.upstream), 0.1)
	})
}

func TestABlobYieldsUnlessSomeImageExpeditesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPacer(32*store.ChunkSize, 0)
		shared := record.Item{Digest: digest.FromString("shared")}
		secondsBesideAPull := func() float64 {
			time.Sleep(time.Minute) // refills the burst
			began := time.Now()
			for range 33 {
				p.noteForeground()
				p.wait(t.Context(), p.up, shared.Digest, store.ChunkSize, nil)
			}
			return time.Since(began).Seconds()
		}
		one, other := record.ImageID{Repo: "one"}, record.ImageID{Repo: "other"}
		p.expedited.set(one, []record.Item{shared})
		p.expedited.set(other, []record.Item{shared})
		p.expedited.set(one, nil)
		assert.InDelta(t, 1, secondsBesideAPull(), 0.1)
		p.expedited.set(other, nil)
		assert.InDelta(t, 32, secondsBesideAPull(), 0.1)
	})
}
