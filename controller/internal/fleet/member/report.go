package member

import (
	"context"
	"reflect"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// minReportInterval matches the rate at which the hub accepts one member's reports.
const minReportInterval = 500 * time.Millisecond

// Connect implements copies.Target, as do Allow and Report. In pull mode, a member writes the copies to its own cluster.
func (m *Member) Connect(context.Context) (client.WithWatch, error) { return m.deps.Live, nil }

// Allow applies the member's limits.
func (m *Member) Allow(set link.Assignment) error { return m.options.Limits.allowSet(set) }

// Report stores the statuses for the next report to the hub, and sends that soon if they have changed.
func (m *Member) Report(_ context.Context, statuses []v1alpha1.CopyStatus, err error) {
	if orders := m.orders.Load(); err != nil && orders != nil {
		m.options.Log.Warn("reconciling the copies of the hub's sets", "error", err)
		message := "The member cannot use its own API server: " + err.Error()
		for _, set := range orders.Sets {
			unknown := v1alpha1.CopyStatus{Set: set.Key(), Revision: set.Revision, State: v1alpha1.StateUnknown, Message: message}
			statuses = append(statuses, unknown)
		}
	}
	old := m.statuses.Swap(&statuses)
	if old == nil || !reflect.DeepEqual(*old, statuses) {
		m.reportSoon.Notify()
	}
}

// sendReports reports after each change, and at least once in each heartbeat.
func (m *Member) sendReports(ctx context.Context) {
	for delay := time.Hour; m.reportSoon.Wait(ctx, delay); {
		orders := m.orders.Load()
		statuses := m.statuses.Load()
		// Wait for the first pass over the copies. The hub would take a report without them to mean that they are all pending.
		if orders == nil || statuses == nil && m.pulls(orders) {
			continue
		}
		began := time.Now()
		report := link.Report{Vitals: m.vitals(ctx, orders.Heartbeat)}
		if statuses != nil {
			report.Sets = *statuses
		}
		if err := m.hub.Load().Report(ctx, report); err != nil {
			m.options.Log.Debug("reporting to the hub", "error", err) // the session warns if the problem lasts
			delay = min(orders.Heartbeat, backoff.Max) / 2
		} else {
			delay = orders.Heartbeat - time.Since(began)
		}
		loop.Sleep(ctx, min(minReportInterval, orders.Heartbeat))
		delay -= minReportInterval
	}
}

func (m *Member) vitals(ctx context.Context, heartbeat time.Duration) v1alpha1.Vitals {
	vitals := v1alpha1.Vitals{Version: m.options.Version, Mode: m.options.Mode, Labels: labels.Set(m.options.Labels).String()}
	ctx, cancel := context.WithTimeout(ctx, 2*heartbeat)
	defer cancel()
	status, err := m.deps.Mesh.Status(ctx)
	if err != nil {
		vitals.Health = string(api.HealthFailing)
		vitals.Problems = []v1alpha1.MemberProblem{{Code: "MeshUnreachable", Message: err.Error()}}
		return vitals
	}
	vitals.Health = string(status.Health)
	for _, peer := range status.Peers {
		if peer.State == "alive" {
			vitals.Peers++
			vitals.CapacityBytes += peer.Capacity
			vitals.FreeBytes += peer.Room
		}
	}
	for _, problem := range status.Problems {
		// The other problems that leave the mesh healthy are normal for a member, which may have no route to a registry.
		if problem.Health != api.HealthOK || problem.Code == api.CodePeerDown {
			vitals.Problems = append(vitals.Problems, v1alpha1.MemberProblem{Code: string(problem.Code), Message: problem.Message})
		}
	}
	return vitals
}
