package rank_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

func names(n int) []string {
	all := make([]string, n)
	for i := range all {
		all[i] = fmt.Sprint("node", i)
	}
	return all
}

// Peers of different releases must agree on who is responsible.
func TestTheOrderIsPartOfTheProtocol(t *testing.T) {
	assert.Equal(t, []string{"node4", "node0", "node1", "node3", "node2"}, rank.Order("docker.io/library/nginx", names(5)))
}

func TestRemovingAPeerReordersNobody(t *testing.T) {
	for i := range 200 {
		key, peers := fmt.Sprint("key", i), names(12)
		order := rank.Order(key, peers)
		require.Equal(t, order[:i%13], rank.First(key, peers, i%13))
		gone := func(name string) bool { return name == fmt.Sprint("node", i%12) }
		require.Equal(t, slices.DeleteFunc(order, gone), rank.Order(key, slices.DeleteFunc(peers, gone)))
	}
}

func TestKeysAreSharedEvenly(t *testing.T) {
	first := map[string]int{}
	for i := range 10_000 {
		first[rank.First(fmt.Sprint("key", i), names(10), 1)[0]]++
	}
	for _, name := range names(10) {
		assert.InEpsilon(t, 1000, first[name], 0.1)
	}
}

func BenchmarkKeepersAmong5000(b *testing.B) {
	peers := names(5000)
	for b.Loop() {
		rank.First("docker.io/library/nginx", peers, 5)
	}
}

func TestAmongAgreesWithFirst(t *testing.T) {
	peers := names(20)
	for i := range 50 {
		key := fmt.Sprint("key", i)
		first := rank.First(key, peers, i%8)
		for _, peer := range peers {
			require.Equal(t, slices.Contains(first, peer), rank.Among(key, peer, peers, i%8), "%s for %s", peer, key)
		}
	}
}

func BenchmarkAmong5000(b *testing.B) {
	peers := names(5000)
	keys := names(1000)
	for i := 0; b.Loop(); i++ {
		rank.Among(keys[i%len(keys)], "node7", peers, 5)
	}
}
