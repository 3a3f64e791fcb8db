package hub

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// problemInterval is the least time between two Events for one problem of one member.
const problemInterval = 10 * time.Minute

// reported is what the leader has raised Events for, about one member.
type reported struct {
	ready    metav1.Condition
	problems map[string]time.Time
}

// Lead does the leader's part until ctx ends.
func (h *Hub) Lead(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()
	// These run in separate goroutines, so that slow writes to the API server do not delay stopping the pushes to a revoked member.
	running.Go(func() { h.pushAll(ctx) })
	running.Go(func() {
		current := map[types.UID]*reported{}
		h.onEachPlan(ctx, func(p *plan) { current = h.reportMembers(ctx, p, current) })
	})
	for ctx.Err() == nil {
		if err := h.sweepTokens(ctx); err != nil && ctx.Err() == nil {
			h.Log.Warn("deleting old join tokens", "error", err)
		}
		loop.Sleep(ctx, time.Hour)
	}
	return nil
}

// onEachPlan calls act with the current plan, and again whenever there is a newer one, until ctx ends.
func (h *Hub) onEachPlan(ctx context.Context, act func(*plan)) {
	for p := h.current(ctx); p != nil; p = h.plan.Load() {
		act(p)
		select {
		case <-ctx.Done():
			return
		case <-p.outdated:
		}
	}
}

func (h *Hub) reportMembers(ctx context.Context, p *plan, before map[types.UID]*reported) map[types.UID]*reported {
	current := map[types.UID]*reported{}
	for _, m := range p.members {
		current[m.UID] = cmp.Or(before[m.UID], &reported{problems: map[string]time.Time{}})
		h.reportReadiness(ctx, m, current[m.UID])
		if m.cluster != nil {
			h.reportProblems(m, current[m.UID])
		}
	}
	return current
}

func (h *Hub) reportReadiness(ctx context.Context, m *member, last *reported) {
	conditions := slices.Clone(m.Status.Conditions)
	changed := meta.SetStatusCondition(&conditions, m.ready)
	if !changed || ctx.Err() != nil {
		last.ready = m.ready
		return
	}
	if err := h.patchStatus(ctx, m, statusPatch{Conditions: conditions}); client.IgnoreNotFound(err) != nil {
		h.Log.Warn("writing a member's condition", "member", m.Name, "error", err)
		return
	}
	if m.ready.Reason != last.ready.Reason {
		if api.Code(m.ready.Reason).Kind().Cure != "" {
			h.Events.Eventf(m.DeepCopy(), nil, corev1.EventTypeWarning, m.ready.Reason, "Watch", "%.900s", m.ready.Message)
		} else if m.ready.Status == metav1.ConditionTrue {
			h.Events.Eventf(m.DeepCopy(), nil, corev1.EventTypeNormal, v1alpha1.ConditionReady, "Watch", "%s", m.ready.Message)
		}
	}
	last.ready = m.ready
}

// reportProblems raises one Event for each problem, for as long as that lasts.
// It remembers a bounded number of codes, so a member cannot flood the hub with Events by inventing them.
func (h *Hub) reportProblems(m *member, last *reported) {
	for code, seenAt := range last.problems {
		if time.Since(seenAt) > problemInterval {
			delete(last.problems, code)
		}
	}
	for _, problem := range m.Status.Vitals.Problems {
		_, known := last.problems[problem.Code]
		if !known && len(last.problems) >= 2*maxProblems {
			continue
		}
		last.problems[problem.Code] = time.Now()
		if !known {
			h.Events.Eventf(m.DeepCopy(), nil, corev1.EventTypeWarning, problem.Code, "Report",
				"In the cluster %s: %.800s", m.Name, problem.Message)
		}
	}
}
