package usage

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// FactorAnnotation on a namespace says how many replicas its images get.
const FactorAnnotation = "kuik-mesh.io/replication-factor"

// Allowance is what one namespace asks for, and how much of that its cap allows.
type Allowance struct {
	Demands []Demand
	// Problems are those of the namespace as a whole.
	Problems []api.Problem
	Budget   *Budget

	limit settings.Cap
	// factor is the namespace's replication factor after the cap. If it is 0, pins give no number, and peers use meshFactor.
	factor, meshFactor int
}

func newAllowance(namespace *corev1.Namespace, current *settings.Settings) *Allowance {
	limit := current.CapOf(namespace.Name)
	a := &Allowance{limit: limit, Budget: newBudget(limit.Bytes), meshFactor: current.ReplicationFactor}
	if granted, capped := limitReplicas(limit, a.meshFactor); capped {
		a.factor = granted
	}
	written, present := namespace.Annotations[FactorAnnotation]
	asked, valid := parseReplicas(written)
	switch granted, capped := limitReplicas(limit, asked); {
	case !present:
	case !valid:
		a.report(api.CodeInvalidReplicationFactor, "The annotation %s is %.40q, so the default applies.", FactorAnnotation, written)
	case capped:
		a.report(api.CodeOverCap, "The annotation %s asks for %.40s replicas. The cap of %d applies.",
			FactorAnnotation, strings.TrimSpace(written), granted)
		fallthrough
	default:
		a.factor = granted
	}
	return a
}

func (a *Allowance) report(code api.Code, format string, args ...any) {
	a.Problems = append(a.Problems, code.Problem(fmt.Sprintf(format, args...)))
}

// Replicas returns the replicas that an image gets, and whether the cap has reduced them.
// requested is an ImageSet's own number, or "" for the namespace's factor.
func (a *Allowance) Replicas(requested string) (granted int, capped bool) {
	if asked, given := parseReplicas(requested); given {
		return limitReplicas(a.limit, asked)
	}
	return cmp.Or(a.factor, a.meshFactor), false
}

// candidate is a demand that has not yet been charged to the budget.
type candidate struct {
	Demand
	use
	// size is 0 if it is not known.
	size   int64
	digest string
}

// priority is lowest for pods, which are charged first. Workloads' templates follow, and then ImageSets.
func (c *candidate) priority() int {
	switch {
	case c.pod:
		return 0
	case c.Set == "":
		return 1
	}
	return 2
}

// grant turns the candidates into a.Demands, with their replicas, and marks those that are over the cap.
func (a *Allowance) grant(candidates []candidate, inventory *peers.Inventory) {
	if a.limit.Bytes > 0 && inventory != nil {
		a.charge(candidates, inventory)
	}
	for _, c := range candidates {
		c.Replicas = a.factor
		if c.entry.replicas != "" {
			c.Replicas, _ = a.Replicas(c.entry.replicas)
		}
		a.Demands = append(a.Demands, c.Demand)
	}
}

// grantWhatIsLeft adds the earlier revisions that still fit under the cap, the newest first. It is no problem if some do not.
func (a *Allowance) grantWhatIsLeft(candidates []candidate, inventory *peers.Inventory) {
	slices.SortFunc(candidates, func(x, y candidate) int {
		return cmp.Or(cmp.Compare(x.Age, y.Age), cmp.Compare(x.size, y.size), strings.Compare(x.Image.String(), y.Image.String()))
	})
	left := a.Budget.clone() // ImageSets go on to spend the original
	replicas, _ := a.Replicas("")
	for _, c := range candidates {
		if c.size == 0 || left.charge(c.digest, c.size, PossibleReplicas(replicas, inventory.Peers)) {
			c.Replicas = a.factor
			a.Demands = append(a.Demands, c.Demand)
		}
	}
}

// charge spends the budget on the candidates in order of priority, and sets OverCap on those that do not fit.
// The order does not depend on what is pinned, so every call picks the same images.
func (a *Allowance) charge(candidates []candidate, inventory *peers.Inventory) {
	slices.SortFunc(candidates, func(x, y candidate) int {
		return cmp.Or(cmp.Compare(x.priority(), y.priority()), cmp.Compare(x.entry.created, y.entry.created), strings.Compare(x.Set, y.Set),
			cmp.Compare(x.entry.position, y.entry.position), cmp.Compare(x.size, y.size), strings.Compare(x.Image.String(), y.Image.String()))
	})
	for i := range candidates {
		if c := &candidates[i]; c.size > 0 {
			replicas, _ := a.Replicas(c.entry.replicas)
			c.OverCap = !a.Budget.charge(c.digest, c.size, PossibleReplicas(replicas, inventory.Peers))
		}
	}
	var rejected []string
	for i := range candidates {
		c := &candidates[i]
		// If the inventory is partial, an image of unknown size may be rightly pinned on a peer that did not answer.
		if c.size <= 0 && !a.Budget.AllowsUnknown() && !inventory.Partial {
			c.OverCap = true
		}
		if c.OverCap {
			rejected = append(rejected, strings.TrimSuffix(c.Image.Repository.String()+":"+c.Image.Tag, ":"))
		}
	}
	if len(rejected) > 0 {
		slices.Sort(rejected)
		rejected = slices.Compact(rejected)
		a.report(api.CodeOverCap, "Images that do not fit: %d, such as %s. %s.", len(rejected), rejected[0], a.Budget)
	}
}
