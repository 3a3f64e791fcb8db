package usage

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestABudgetAdmitsExactlyWhatFits(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 7))
	for range 300 {
		limit := random.Int64N(1000) + 1
		budget := newBudget(limit)
		kept := map[int64]int{}
		for range 20 {
			size, replicas := random.Int64N(8)*20+1, random.IntN(4)+1
			total := size * int64(max(replicas-kept[size], 0))
			for other, count := range kept {
				total += other * int64(count)
			}
			require.Equal(t, total <= limit, budget.charge(fmt.Sprint(size), size, replicas))
			if total <= limit {
				kept[size] = max(kept[size], replicas)
			}
		}
	}
}

func TestAClaimedSizeCannotWrapAround(t *testing.T) {
	assert.False(t, newBudget(1<<40).charge("a", math.MaxInt64/2+1, 4))
	assert.True(t, newBudget(0).charge("a", math.MaxInt64, 4))
}
