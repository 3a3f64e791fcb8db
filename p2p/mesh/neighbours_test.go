package mesh

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

func TestNeighboursAreFewMutualMostlyInTheZoneAndJoinAllByShortPaths(t *testing.T) {
	const size = 300
	m := listing(size)
	defer m.members.Close()
	for i := size - 1; i >= 0; i-- { // its own change comes last, and shows the others'
		gossipOf(m, i, membership.Meta{Zone: fmt.Sprint(i % 3)})
	}
	view := m.View()
	neighbours := map[string][]string{}
	for _, name := range view.Live {
		neighbours[name] = new(neighbourhood).update(name, view)
	}
	var links, crossZone int
	for name, others := range neighbours {
		require.LessOrEqual(t, len(others), 2*rings)
		for _, other := range others {
			require.Contains(t, neighbours[other], name)
			links++
			if view.Member(name).Zone != view.Member(other).Zone {
				crossZone++
			}
		}
	}
	assert.Less(t, crossZone, links/4)

	hops := map[string]int{"n0": 0}
	for queue := []string{"n0"}; len(queue) > 0; queue = queue[1:] {
		for _, next := range neighbours[queue[0]] {
			if _, reached := hops[next]; !reached {
				hops[next] = hops[queue[0]] + 1
				require.LessOrEqual(t, hops[next], 6)
				queue = append(queue, next)
			}
		}
	}
	assert.Len(t, hops, size)
}

func TestNeighboursThatFollowTheChangesAreThoseOfTheWholeList(t *testing.T) {
	const size = 50
	random := rand.New(rand.NewPCG(1, 2))
	m := listing(size)
	defer m.members.Close()
	var followed neighbourhood
	largest := 0
	smallest := size
	for range 500 {
		i := random.IntN(size)
		if random.IntN(3) == 0 {
			m.members.SetGone(numbered(i))
		} else {
			gossipOf(m, i, membership.Meta{Zone: fmt.Sprint(random.IntN(3)), Boot: random.Int64N(2)})
		}
		view := m.View()
		require.Equal(t, new(neighbourhood).update("n0", view), followed.update("n0", view))
		largest = max(largest, len(view.Live))
		smallest = min(smallest, len(view.Live))
	}
	assert.Greater(t, largest, fullMesh)
	assert.Less(t, smallest, fullMesh)
}
