//go:build e2e

package fleet

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
)

const (
	memberCount, setCount = 100, 100
	goal                  = 10 * time.Second
)

// simulated speaks the real protocol with a key of its own, and reports every set as ready at once.
type simulated struct {
	hub    *link.Client
	orders atomic.Pointer[link.Orders]
	news   chan struct{}
}

func (s *simulated) follow(ctx context.Context) {
	for last := (link.Orders{}); ctx.Err() == nil; {
		orders, err := s.hub.Orders(ctx, last)
		if err != nil {
			time.Sleep(250 * time.Millisecond)
			continue
		}
		last = orders
		s.orders.Store(&orders)
		select {
		case s.news <- struct{}{}: // also once in each heartbeat
		default:
		}
	}
}

func (s *simulated) report(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.news:
		}
		report := link.Report{Vitals: v1alpha1.Vitals{Mode: v1alpha1.ModePull, Health: "ok", Peers: 3}}
		for _, set := range s.orders.Load().Sets {
			report.Sets = append(report.Sets, v1alpha1.CopyStatus{Set: set.Key(), Revision: set.Revision, State: "Ready"})
		}
		_ = s.hub.Report(ctx, report) // one that fails shows in the time
		time.Sleep(500 * time.Millisecond)
	}
}

// BenchmarkFleet times a change on a real hub of two replicas: until every member
// has it, and until the hub has summed their reports up as Ready.
func BenchmarkFleet(b *testing.B) {
	l := newLab(b)
	hub, named := l.cluster("hub", 1), origin.StartNamed(b, registry)
	require.NoError(b, hub.boot())
	require.NoError(b, hub.install(`fleet: {hub: {enabled: true, namespaces: [shop]}}`, 2))
	require.NoError(b, hub.startPeers(1, named.Env()))
	push := func(set, version int) string {
		return nameOf(named.At[registry].PushNew(fmt.Sprintf("shop/app%d", set), fmt.Sprintf("v%d", version), 1000))
	}
	var sets strings.Builder
	for i := range setCount {
		sets.WriteString(setText(fmt.Sprintf("set%d", i), fmt.Sprintf(`{images: [%s], placement: {clusterSelector: {matchLabels: {region: eu}},
      overrides: [{clusterSelector: {matchLabels: {size: edge}}, registry: mirror.example}]}}`, push(i, 0))))
	}
	require.NoError(b, hub.apply(sets.String()))
	members := simulate(l, hub)
	awaitSummed(b, hub, "")

	version := 1
	for _, change := range []struct {
		name    string
		sets    int
		patch   func(set int) string
		arrived func(*v1alpha1.ImageSetSpec) bool
	}{
		{"one-set-replicas", 1, func(int) string { return fmt.Sprintf(`{"spec": {"replicas": %d}}`, version) },
			func(spec *v1alpha1.ImageSetSpec) bool {
				return spec.Replicas != nil && spec.Replicas.IntValue() == version
			}},
		{"one-set-new-image", 1, func(set int) string { return fmt.Sprintf(`{"spec": {"images": [%q]}}`, push(set, version)) },
			func(spec *v1alpha1.ImageSetSpec) bool {
				return strings.Contains(spec.Images[0], fmt.Sprintf(":v%d@", version))
			}},
		{"all-sets-replicas", setCount, func(int) string { return fmt.Sprintf(`{"spec": {"replicas": %d}}`, version) },
			func(spec *v1alpha1.ImageSetSpec) bool {
				return spec.Replicas != nil && spec.Replicas.IntValue() == version
			}},
	} {
		b.Run(change.name, func(b *testing.B) {
			var reached, summed []time.Duration
			for b.Loop() {
				version++
				began := time.Now()
				for i := range change.sets {
					hub.patchSet(b, fmt.Sprintf("set%d", i), change.patch(i))
				}
				await(b, func(context.Context) error { return reachedAll(members, change.sets, change.arrived) })
				reached = append(reached, time.Since(began))
				awaitSummed(b, hub, map[bool]string{true: "set0"}[change.sets == 1])
				summed = append(summed, time.Since(began))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(slices.Max(reached).Seconds(), "s-to-reach-all")
			b.ReportMetric(slices.Max(summed).Seconds(), "s-to-Ready")
			if slices.Max(reached) > goal {
				b.Errorf("a change took %s to reach all, and the goal is %s", slices.Max(reached), goal)
			}
		})
	}
}

func simulate(l *lab, hub *cluster) (members []*simulated) {
	way := l.balancer(hub, 2)
	var running sync.WaitGroup
	l.Cleanup(running.Wait)
	hub.invite(l)
	for i := range memberCount {
		name := fmt.Sprintf("member%d", i)
		token := l.must(fleet.Invite(l.Context(), hub, client.ObjectKey{Namespace: system, Name: "kuik-mesh"}, fleet.Invitation{Life: time.Hour}))
		s := &simulated{hub: dial(l, way.address, token, name, nil), news: make(chan struct{}, 1)}
		application := link.Application{Token: token, Mode: v1alpha1.ModePull, Labels: map[string]string{"region": "eu", "size": []string{"edge", "large"}[i%2]}}
		await(l, func(ctx context.Context) error { return s.hub.Join(ctx, application) })
		members = append(members, s)
	}
	for i, s := range members {
		hub.patchMember(l, fmt.Sprintf("member%d", i), `{"spec": {"accepted": true}}`)
		running.Go(func() { s.follow(l.Context()) })
		running.Go(func() { s.report(l.Context()) })
	}
	return members
}

func reachedAll(members []*simulated, sets int, arrived func(*v1alpha1.ImageSetSpec) bool) error {
	for i, member := range members {
		count := 0
		for _, set := range member.orders.Load().Sets {
			if set.Spec != nil && arrived(set.Spec) {
				count++
			}
		}
		if count != sets {
			return fmt.Errorf("member%d has the change in %d of %d sets", i, count, sets)
		}
	}
	return nil
}

// awaitSummed waits for one set, or without a name for all.
func awaitSummed(b *testing.B, hub *cluster, name string) {
	only := client.MatchingFields{"metadata.namespace": "shop"}
	if name != "" {
		only["metadata.name"] = name
	}
	require.NoError(b, poll.Until(b.Context(), 2*waitTimeout, func(ctx context.Context) error {
		var list v1alpha1.ImageSetList
		err := hub.List(ctx, &list, only)
		for _, set := range list.Items {
			if s := set.Status; s.ObservedGeneration != set.Generation || !meta.IsStatusConditionTrue(s.Conditions, "Ready") || len(s.Clusters) != memberCount {
				return fmt.Errorf("%s is ready on %s: %+v", set.Name, s.ReadyClusters, s.Conditions)
			}
		}
		return err
	}))
}
