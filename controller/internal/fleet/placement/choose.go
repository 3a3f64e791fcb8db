package placement

import (
	"cmp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

// Cluster is an accepted member.
type Cluster struct {
	Name      string
	Labels    labels.Set
	FreeBytes int64
	// Unavailable is why the member's last report does not count, such as that it is too old. It is empty for a member that is ready.
	Unavailable string
	// Copies is the member's last report, by the set's key.
	Copies map[string]v1alpha1.CopyStatus
}

// The preferences for a cluster when only some can have a set, best first.
const (
	hasSetReady = iota
	hasSet
	available
	ineligible
)

// choose returns the clusters that get the set, sorted by name, and how many match its selector.
// A cluster that has the set keeps it as long as it matches, however its free space changes and even if it stops reporting.
func (r *Rule) choose(clusters []*Cluster, before map[string]v1alpha1.ClusterStatus) (chosen []*Cluster, matching int) {
	chosen = slices.DeleteFunc(slices.Clone(clusters), func(c *Cluster) bool { return !r.Matches(c) })
	matching = len(chosen)
	if limit := r.set.Spec.Placement.NumberOfClusters; limit > 0 {
		var names []string
		for _, c := range chosen {
			names = append(names, c.Name)
		}
		// Ties are broken by rendezvous hash, which spreads the sets over clusters that are otherwise equal.
		tieBreak := map[string]int{}
		for place, name := range rank.Order(Unchanged(r.set).Key(), names) {
			tieBreak[name] = place
		}
		preference := func(c *Cluster) int {
			switch was, had := before[c.Name]; {
			case was.Ready:
				return hasSetReady
			case had:
				return hasSet
			case c.Unavailable == "":
				return available
			}
			return ineligible
		}
		chosen = slices.DeleteFunc(chosen, func(c *Cluster) bool { return preference(c) == ineligible })
		slices.SortFunc(chosen, func(a, b *Cluster) int {
			return cmp.Or(preference(a)-preference(b), cmp.Compare(b.FreeBytes, a.FreeBytes), tieBreak[a.Name]-tieBreak[b.Name])
		})
		chosen = chosen[:min(limit, len(chosen))]
	}
	slices.SortFunc(chosen, func(a, b *Cluster) int { return strings.Compare(a.Name, b.Name) })
	return chosen, matching
}
