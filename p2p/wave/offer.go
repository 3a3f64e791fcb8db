package wave

import "slices"

// offerSources adds further sources to the advice for a member whose parent is complete.
// Any other member is in a chain, where more sources would only take bandwidth from the members before it.
func (w *Wave) offerSources(m *member, r Report, advice *Advice) {
	if m.state == Leading {
		w.upstreamUser = m.name
	} else if w.upstreamUser == m.name && r.Parallel && m.parent != nil && m.parent.state != Complete {
		w.upstreamUser = "" // a move down its chain has taken its sources, so the new head goes on in its place
	}
	if m.parent == nil || m.parent.state != Complete || w.fanOut > 1 {
		return
	}
	// Upstream adds at most one copy to a rollout, so only one member may use it.
	if r.Slow && w.upstreamUser == "" {
		w.upstreamUser = m.name
	}
	advice.UseUpstream = r.Slow && w.upstreamUser == m.name
	spare := advice.Spare[:0]
	for _, holder := range w.members {
		idle := holder.state == Complete && len(holder.children) == 0 && holder.failures == 0
		near := holder.zone == m.zone || m.parent.zone != m.zone
		if idle && near && !slices.Contains(r.Avoid, holder.name) && len(spare) < cap(spare) {
			spare = append(spare, holder.name)
		}
	}
}
