package download

import (
	"context"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/p2p/coordinator"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// maxAvoided bounds the unreachable and suspect peers that a report names.
const maxAvoided = 32

// report adds what this peer knows of the mesh to a schedule's report, and sends it to the coordinator.
func (d *download) report(ctx context.Context, report wave.Report) (wave.Advice, error) {
	e := d.engine
	view := e.cfg.Mesh.View()
	report.Peer = e.cfg.Mesh.Name()
	report.Zone = e.cfg.Mesh.Zone()
	report.Oldest = d.spool.State().Oldest
	report.Avoid = append(report.Avoid, d.peersToAvoid(view, report.Parent)...)
	if report.State == wave.Seeking {
		for _, name := range rank.First(report.Peer, d.want.Holders, pacing.MaxHints) {
			member := view.Member(name)
			if member.Responsive() && name != report.Peer && !slices.Contains(report.Avoid, name) {
				report.Hints = append(report.Hints, wave.Holder{Peer: name, Zone: member.Zone})
			}
		}
	}
	return e.coordinator.Report(ctx, d.want.key(), report)
}

func (d *download) peersToAvoid(view *mesh.View, parent string) (names []string) {
	for _, peer := range d.engine.cfg.Peers.Unreachable() {
		names = append(names, peer.Name)
	}
	for _, name := range view.Suspects {
		if name == parent {
			continue
		}
		member := view.Member(name)
		// A suspect that may hold the lease gets a moment to answer again, as passing it over means a second download.
		if time.Since(member.Since) > d.engine.cfg.PeerTimeout/2 || slices.Contains(d.want.Holders, member.Name) {
			names = append(names, member.Name)
		}
	}
	return names[:min(len(names), maxAvoided)]
}

// lastReport is the zero report if the download never had its turn.
func (d *download) lastReport(state wave.State) (report wave.Report) {
	d.withSchedule(func(s *schedule.Download, _ time.Time) { report = s.Report(state) })
	return report
}

// sendLastReport tells the coordinator how the download ended, if that has heard of it and wants to know.
func (d *download) sendLastReport(state wave.State) wave.Advice {
	report := d.lastReport(state)
	if report.State != state || d.engine.ctx.Err() != nil {
		return wave.Advice{}
	}
	wanted := true
	d.withSchedule(func(s *schedule.Download, _ time.Time) { wanted = state != wave.Complete || s.ReportsCompletion() })
	if !wanted {
		return wave.Advice{Common: true}
	}
	advice, _ := d.report(d.engine.ctx, report) // a silent member is forgotten anyway
	return advice
}

func (e *Engine) answerProgress(_ context.Context, _ mesh.Member, key coordinator.Key) (schedule.Progress, error) {
	// In this order, a download that finishes meanwhile is found in the store.
	if d := e.running(key); d != nil {
		state := d.spool.State()
		answer := schedule.Progress{Found: true, Complete: state.Verified && state.Oldest == 0, Available: state.Available}
		d.withSchedule(func(s *schedule.Download, _ time.Time) { answer.Waiting = s.Waiting() })
		return answer, nil
	}
	stored, err := e.cfg.Store.Open(digest.Digest(key.Digest))
	if err != nil {
		return schedule.Progress{}, nil //nolint:nilerr // not having it is an answer
	}
	defer stored.Close()
	return schedule.Progress{Found: true, Complete: true, Available: stored.Size()}, nil
}
