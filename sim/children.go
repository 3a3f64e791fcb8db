package sim

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	// relayWindow is how many of its latest bytes a relay keeps.
	relayWindow = 8 << 20
	// maxChildDelay is how long a relay keeps older bytes for a child. A real relay stops reading meanwhile, and this one does not.
	maxChildDelay = time.Second
)

// place records the download's position in its tree, and applies the tree's rule to its children.
func (d *download) place(ticket wave.Ticket, holdsLease bool) {
	d.ticket = ticket
	d.holdsLease = holdsLease
	for _, child := range slices.Clone(d.children) {
		switch accepted := child.transfer != nil; {
		case accepted && !d.mayServe(child):
			child.reset()
		case !accepted && d.mayServe(child):
			child.askPeer()
		}
	}
}

func (d *download) mayServe(child *request) bool {
	return wave.MayServe(d.ticket, d.holdsLease, child.Ticket)
}

// oldest is the first byte that the download can still send.
func (d *download) oldest() int64 {
	if d.storage == onDisk {
		return 0
	}
	oldest := d.offset() - relayWindow
	for _, child := range d.children {
		oldest = min(oldest, child.reached())
	}
	return max(oldest, 0)
}

// keeps reports whether the byte at offset can be sent, now or when it has arrived.
func (d *download) keeps(offset int64) bool {
	return d.storage == onDisk || d.oldest() <= offset && offset < d.offset()+relayWindow
}

func (d *download) dropLaggingChildren() {
	if d.storage == onDisk {
		return
	}
	for _, child := range slices.Clone(d.children) {
		if child.reached() >= d.offset()-relayWindow {
			child.inWindowAt = d.m.world.now()
		} else if d.m.world.now()-child.inWindowAt > maxChildDelay {
			child.reset()
		}
	}
}

// waitingChildren returns the ranges that children have asked for ahead of the download's offset.
func (d *download) waitingChildren() (ranges []schedule.Range) {
	for _, child := range d.children {
		if child.Bounded && child.transfer != nil && child.reached() > d.offset() {
			ranges = append(ranges, schedule.Range{Start: child.reached(), End: child.Range.End})
		}
	}
	return ranges
}
