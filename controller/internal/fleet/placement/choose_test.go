package placement

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
)

func pick(name string, count int, clusters []*Cluster, had ...string) (names []string) {
	set := &v1alpha1.ImageSet{ObjectMeta: metav1.ObjectMeta{Name: name}}
	set.Spec.Placement = &v1alpha1.Placement{NumberOfClusters: count}
	before := map[string]v1alpha1.ClusterStatus{}
	for _, name := range had {
		before[name] = v1alpha1.ClusterStatus{Name: name}
	}
	chosen, _ := (&Rule{set: set, selector: labels.Everything()}).choose(clusters, before)
	for _, cluster := range chosen {
		names = append(names, cluster.Name)
	}
	return names
}

func TestThoseWithTheMostFreeSpaceAreChosenAndThenKept(t *testing.T) {
	clusters := []*Cluster{
		{Name: "a", FreeBytes: 1}, {Name: "b", FreeBytes: 3}, {Name: "c", FreeBytes: 9, Unavailable: "gone"}, {Name: "d", FreeBytes: 2},
	}
	chosen := pick("set", 2, clusters)
	require.Equal(t, []string{"b", "d"}, chosen)
	random := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		for _, cluster := range clusters {
			cluster.FreeBytes = random.Int64N(10)
			cluster.Unavailable = []string{"", "gone"}[random.IntN(2)]
		}
		require.Equal(t, chosen, pick("set", 2, clusters, chosen...))
	}
}

func TestEqualClustersShareTheSets(t *testing.T) {
	counts := map[string]int{}
	for i := range 300 {
		counts[pick(fmt.Sprint("set", i), 1, []*Cluster{{Name: "a"}, {Name: "b"}, {Name: "c"}})[0]]++
	}
	for _, name := range []string{"a", "b", "c"} {
		assert.InDelta(t, 100, counts[name], 30, name)
	}
}
