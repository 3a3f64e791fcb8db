package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	maxProbed = 64
	// Clocks order simultaneous writes to a tag, and decide when a tag's TTL ends and when an image expires.
	noticeableSkew = 2 * time.Second
	harmfulSkew    = time.Minute
)

type probed struct {
	member mesh.Member
	result mesh.Probing
}

func (d *Doctor) peers(ctx context.Context) (found checks) {
	chosen, others := choose(d.Mesh.Name(), d.Mesh.View())
	if others == 0 {
		found.skip(api.StepPorts, "this peer knows no other")
		return found
	}
	results := make([]probed, len(chosen))
	var probing sync.WaitGroup
	for i, member := range chosen {
		probing.Go(func() { results[i] = probed{member, d.Mesh.Probe(ctx, member)} })
	}
	probing.Wait()
	slices.SortFunc(results, func(a, b probed) int { return cmp.Compare(a.member.Name, b.member.Name) })
	return slices.Concat(checkPorts(results, others), checkClocks(results))
}

// choose prefers the peers that seem to be in trouble, and leaves half the places for the rest.
func choose(self string, view *mesh.View) (chosen []mesh.Member, others int) {
	var troubled, fine []string
	for _, m := range view.Members {
		switch {
		case m.Name == self || m.State == mesh.Left:
		case m.Responsive():
			fine = append(fine, m.Name)
		default:
			troubled = append(troubled, m.Name)
		}
	}
	names := rank.First(self, troubled, max(maxProbed/2, maxProbed-len(fine)))
	for _, name := range append(names, rank.First(self, fine, maxProbed-len(names))...) {
		chosen = append(chosen, view.Member(name))
	}
	return chosen, len(troubled) + len(fine)
}

func closed(ports []mesh.Port) (names []string) {
	for _, port := range ports {
		if port.Failure != "" {
			names = append(names, port.Name)
		}
	}
	return names
}

// checkPorts groups peers by the ports that fail, as one firewall rule is likely behind them all.
func checkPorts(results []probed, others int) (found checks) {
	type fault struct{ ports, direction string }
	faults := map[fault][]string{}
	causes := map[fault]string{}
	var unreachable []string
	open := 0
	for _, r := range results {
		if len(closed(r.result.Out)) == len(r.result.Out) && len(r.result.In) == 0 {
			unreachable = append(unreachable, fmt.Sprintf("%s (%s)", r.member.Name, r.member.Address.Addr()))
			continue
		}
		if len(closed(r.result.Out))+len(closed(r.result.In)) == 0 {
			open++
		}
		for direction, ports := range map[string][]mesh.Port{"from this peer to": r.result.Out, "to this peer from": r.result.In} {
			if at := slices.IndexFunc(ports, func(port mesh.Port) bool { return port.Failure != "" }); at >= 0 {
				key := fault{strings.Join(closed(ports), ", "), direction}
				faults[key] = append(faults[key], r.member.Name)
				causes[key] = cmp.Or(causes[key], ports[at].Failure)
			}
		}
	}
	for _, key := range slices.SortedFunc(maps.Keys(faults), func(a, b fault) int {
		return cmp.Or(cmp.Compare(a.direction, b.direction), cmp.Compare(a.ports, b.ports))
	}) {
		found.add(api.StepPorts, api.ResultFailed, "Open "+key.ports+" between the nodes, in both directions.",
			"%s closed %s %s (%s)", key.ports, key.direction, firstFew(faults[key]), causes[key])
	}
	if len(unreachable) > 0 {
		result := api.ResultWarning
		if len(unreachable) == len(results) {
			result = api.ResultFailed
		}
		found.add(api.StepPorts, result, "If those peers run, open the mesh's ports between the nodes.",
			"no port answers on %s", firstFew(unreachable))
	}
	if open > 0 {
		message := fmt.Sprintf("all open, both ways, with %d of %d other peers", open, others)
		if len(results) < others {
			message += fmt.Sprintf("; %d were tried", len(results))
		}
		found.pass(api.StepPorts, "%s", message)
	}
	return found
}

func checkClocks(results []probed) (found checks) {
	results = slices.DeleteFunc(slices.Clone(results), func(r probed) bool { return len(r.result.In) == 0 })
	if len(results) == 0 {
		found.skip(api.StepClock, "no other peer told its time")
		return found
	}
	slices.SortStableFunc(results, func(a, b probed) int { return cmp.Compare(b.result.Skew.Abs(), a.result.Skew.Abs()) })
	var off []string
	for _, r := range results {
		if r.result.Skew.Abs() > noticeableSkew {
			off = append(off, r.member.Name+" is "+describeSkew(r.result.Skew))
		}
	}
	result := api.ResultWarning
	if results[0].result.Skew.Abs() > harmfulSkew {
		result = api.ResultFailed
	}
	switch {
	case len(off) == 0:
		found.pass(api.StepClock, "within %s of the other peers", noticeableSkew)
	case len(off) == len(results) && len(off) > 1:
		found.add(api.StepClock, result, "Synchronise this node's clock, with NTP for instance.",
			"all others differ from this peer: %s", firstFew(off))
	default:
		found.add(api.StepClock, result, "Synchronise the nodes' clocks, with NTP for instance.", "%s", firstFew(off))
	}
	return found
}

func describeSkew(skew time.Duration) string {
	if skew < 0 {
		return skew.Abs().Round(time.Second).String() + " behind"
	}
	return skew.Round(time.Second).String() + " ahead"
}
