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
		capped, plain := newPacer(50*store.ChunkSize, store.ChunkSize, false), newPacer(50*store.ChunkSize, 0, false)
		assert.InDelta(t, 100, seconds(capped, capped.upstream), 0.1)
		assert.InDelta(t, 2, seconds(capped, capped.down), 0.1)
		assert.InDelta(t, 2, seconds(plain, plain.upstream), 0.1)
	})
}

func TestABlobYieldsUnlessSomeImageExpeditesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPacer(32*store.ChunkSize, 0, false)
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

func TestTheCapFollowsTheSpeedThatPullsHaveReached(t *testing.T) {
	const floor, fromUpstream = 50, 60 // in chunks a second, as all the rates here
	for name, tc := range map[string]struct {
		followsLink bool
		pulls       []int
		want        float64
	}{
		"no pull yet":           {true, nil, floor},
		"a slow link":           {true, []int{20}, floor},
		"a fast link":           {true, []int{1000}, 500},
		"a later, slower pull":  {true, []int{1000, 200}, 500},
		"a rate that was given": {false, []int{1000}, floor},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := newPacer(floor*store.ChunkSize, fromUpstream*store.ChunkSize, tc.followsLink)
			for _, speed := range tc.pulls {
				for range speed {
					p.notePulled(&p.received, store.ChunkSize)
					time.Sleep(time.Second / time.Duration(speed))
				}
			}
			rateOf := func(l lane, besideAPull bool) float64 {
				time.Sleep(time.Minute)
				const chunks = 2000
				began := time.Now()
				for range chunks {
					if besideAPull {
						p.noteForeground()
					}
					p.wait(t.Context(), l, "", store.ChunkSize, nil)
				}
				return chunks / time.Since(began).Seconds()
			}
			assert.InEpsilon(t, tc.want, rateOf(p.up, false), 0.02, name)
			assert.InEpsilon(t, tc.want, rateOf(p.down, false), 0.02, name)
			assert.InEpsilon(t, tc.want/32, rateOf(p.down, true), 0.02, name)
			assert.InEpsilon(t, min(tc.want, fromUpstream), rateOf(p.upstream, false), 0.02, name)
		})
	}
}
