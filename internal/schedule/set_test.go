package schedule

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestASetAgreesWithABitmap(t *testing.T) {
	const size = 64
	random := rand.New(rand.NewPCG(1, 0))
	for range 200 {
		var set Set
		bitmap := make([]bool, size+1)
		for range 8 {
			start := random.Int64N(size)
			added := Range{start, min(start+random.Int64N(12), size)}
			set.Add(added)
			copy(bitmap[added.Start:], slices.Repeat([]bool{true}, int(added.Len())))
		}
		for offset := range int64(size) {
			gap := Range{offset + int64(slices.Index(bitmap[offset:], false)), size}
			if next := slices.Index(bitmap[gap.Start:], true); next >= 0 {
				gap.End = gap.Start + int64(next)
			}
			require.Equal(t, gap.Start, set.EndOfRun(offset))
			require.Equal(t, gap, set.firstGap(Range{offset, size}))
		}
	}
}
