//go:build e2e && !race

package virtual

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
)

// scatter is by how much the highest cost among many peers may differ between runs. Who coordinates what is a matter of
// hashes, and who gossips with whom is random. From 250 peers to 1,000 a cost may so grow 1.9 times, where a linear one grows 4 times.
const scatter = 1.5

// negligible is the scatter of costs that are too small for a ratio to mean anything.
func negligible() cost {
	return cost{calls: 20, handshakes: 20, connections: 20, callBytes: 100_000, blobBytes: 4 * largeLayer, gossipBytes: 20_000}
}

// allowance is how much of each measure an event may cost its busiest peer for each further node, on top of growth with log N.
type allowance [measures]float64

// excessGrowth describes each cost that is higher in a large cluster than its value in a small one permits.
func excessGrowth(small, large result, perNode allowance) (excess []string) {
	logRatio := math.Log(float64(large.size)) / math.Log(float64(small.size))
	for kind := range measures {
		logarithmic := scatter*logRatio*float64(small.busiest[kind]) + float64(negligible()[kind])
		limit := int64(logarithmic + perNode[kind]*float64(large.size-small.size))
		if large.busiest[kind] > limit {
			excess = append(excess, fmt.Sprintf("%s: the busiest peer's %s grew from %d among %d peers to %d among %d; the limit is %d",
				large.event, kind, small.busiest[kind], small.size, large.busiest[kind], large.size, limit))
		}
	}
	return excess
}

func TestOnlyLogarithmicOrAllowedGrowthPasses(t *testing.T) {
	of := func(size int, served int64) result { return result{size: size, busiest: cost{calls: served}} }
	assert.Empty(t, excessGrowth(of(250, 80), of(1000, 100), allowance{}))
	assert.Len(t, excessGrowth(of(250, 25), of(1000, 100), allowance{}), 1, "a call from every tenth node")
	assert.Empty(t, excessGrowth(of(250, 250), of(1000, 1000), allowance{calls: 1}))
	assert.Len(t, excessGrowth(of(250, 250), of(1000, 4000), allowance{calls: 1}), 1, "growth with the square")
	assert.Len(t, excessGrowth(of(250, 250), of(1000, 1000), allowance{handshakes: 1}), 1, "another measure's allowance")
}
