package wave

import (
	"cmp"
	"container/heap"
	"slices"
)

const (
	// In a tree of up to maxScanned members, each is looked at as a parent.
	maxScanned = 256
	// A larger tree has a shortlist, of this many members from the child's zone and from each other one.
	shortlistInZone, shortlistElsewhere = 31, 3
)

// zoneHeap holds the members of one zone, with the best parent for a newcomer at the top. It is a heap.Interface.
type zoneHeap struct {
	zone    string
	members []*member
}

// heapEntry is a member's place in a zoneHeap, and the values by which it was put there.
type heapEntry struct {
	heap  *zoneHeap
	index int
	// unfit is 1 for a member that a newcomer cannot read from.
	unfit    int
	cost     cost
	sequence Ticket
}

func (h *zoneHeap) Len() int { return len(h.members) }

func (h *zoneHeap) Less(i, j int) bool {
	a := &h.members[i].entry
	b := &h.members[j].entry
	return cmp.Or(cmp.Compare(a.unfit, b.unfit), a.cost.compare(b.cost), b.sequence.Compare(a.sequence)) < 0
}

func (h *zoneHeap) Swap(i, j int) {
	h.members[i], h.members[j] = h.members[j], h.members[i]
	h.members[i].entry.index = i
	h.members[j].entry.index = j
}

func (h *zoneHeap) Push(pushed any) {
	m, _ := pushed.(*member)
	m.entry.heap = h
	m.entry.index = len(h.members)
	h.members = append(h.members, m)
}

func (h *zoneHeap) Pop() any {
	last := len(h.members) - 1
	m := h.members[last]
	m.entry.heap = nil
	h.members = slices.Delete(h.members, last, last+1)
	return m
}

// rerank follows a change to a member's cost as a parent. m may be nil or forgotten.
// A change that it misses only makes the shortlist worse, since each member on that is assessed afresh.
func (m *member) rerank() {
	if m == nil || m.tree == nil {
		return
	}
	w := m.tree
	if m.entry.heap != nil && m.entry.heap.zone != m.zone {
		w.unrank(m)
	}
	m.entry.cost = w.costOf(m, &member{zone: m.zone}, nil)
	m.entry.cost.busy = 0 // it changes with time alone
	if m.entry.cost.load > 0 {
		m.entry.cost.depth = m.depth
	}
	m.entry.sequence = m.sequence
	m.entry.unfit = 0
	if m.oldest > 0 || m.state != Complete && m.sequence.Zone == rearZone {
		m.entry.unfit = 1
	}
	if m.entry.heap != nil {
		heap.Fix(m.entry.heap, m.entry.index)
		return
	}
	at := slices.IndexFunc(w.heaps, func(h *zoneHeap) bool { return h.zone == m.zone })
	if at < 0 {
		at = len(w.heaps)
		w.heaps = append(w.heaps, &zoneHeap{zone: m.zone})
	}
	heap.Push(w.heaps[at], m)
}

func (w *Wave) unrank(m *member) {
	h := m.entry.heap
	heap.Remove(h, m.entry.index)
	if h.Len() == 0 {
		w.heaps = slices.DeleteFunc(w.heaps, func(other *zoneHeap) bool { return other == h })
	}
}

// shortlist returns the members that are likely to be the best parents in a zone. Its length does not grow with a large tree.
func (w *Wave) shortlist(zone string) []*member {
	if len(w.members) <= maxScanned {
		return w.members
	}
	list := make([]*member, 0, shortlistInZone+shortlistElsewhere*len(w.heaps))
	for _, h := range w.heaps {
		count := shortlistElsewhere
		if h.zone == zone {
			count = shortlistInZone
		}
		list = append(list, h.members[:min(count, h.Len())]...)
	}
	return list
}
