package eviction

import (
	"slices"
	"time"
)

const (
	// A peer accepts replicas from others up to roomPercent of its limit, which leaves the rest
	// for its own pulls. Above shedPercent it asks other peers to take over some replicas.
	roomPercent = 80
	shedPercent = 90
	// sparePercent more is freed than needed, so that a full cache does not evict for every blob.
	sparePercent = 2
	// Above highPercent a peer evicts in the background, down to lowPercent. That is above
	// roomPercent, so the replicas that it accepts from others never start an eviction on their own.
	highPercent = 90
	lowPercent  = 85
)

// PromiseFor is how long a peer that has confirmed its replica to another may not evict it.
// This prevents two peers from both evicting an image because each relies on the other's replica.
const PromiseFor = 15 * time.Second

// Limit is how many bytes a peer may store.
type Limit int64

// Room returns how many bytes the peer can accept from others. committed is the size of its wanted replicas.
func (l Limit) Room(committed int64) int64 { return max(0, int64(l)/100*roomPercent-committed) }

// LimitFor returns about the smallest Limit that has room for so many bytes.
func LimitFor(bytes int64) Limit { return Limit((bytes/roomPercent + 1) * 100) }

// Excess returns how many bytes of wanted replicas the peer should ask others to take over.
func (l Limit) Excess(committed int64) int64 {
	if committed <= int64(l)/100*shedPercent {
		return 0
	}
	return committed - int64(l)/100*roomPercent
}

// Reclaim returns how many bytes to free in the background: none up to the high watermark, and otherwise down to the low one.
func (l Limit) Reclaim(used int64) int64 {
	if used <= int64(l)/100*highPercent {
		return 0
	}
	return used - int64(l)/100*lowPercent
}

// Spare returns the value for Request.Spare.
func (l Limit) Spare() int64 { return int64(l) / 100 * sparePercent }

// Shed picks wanted replicas to move to other peers, least recently used first, until they add up to bytes.
func Shed[ID comparable](wanted []Copy[ID], bytes int64) []ID {
	order := slices.Clone(wanted)
	slices.SortStableFunc(order, func(a, b Copy[ID]) int { return a.LastUsed.Compare(b.LastUsed) })
	var leaving []ID
	for _, c := range order {
		if bytes <= 0 {
			break
		}
		leaving = append(leaving, c.ID)
		for _, blob := range c.Blobs {
			bytes -= blob.Size
		}
	}
	return leaving
}

// Worth has the facts that decide how important one peer's replica of an image is.
type Worth struct {
	// Unwanted is set for an image that has expired or been evicted, and has no pin.
	Unwanted, Pinned bool
	LastUsed         time.Time
	// Copies is the number of replicas in the mesh, and Goal the number there should be.
	Copies, Goal int
	// Complete is whether this peer's replica has all content, and Kept whether it is one of the wanted replicas.
	Complete, Kept bool
}

// Class returns the replica's eviction class.
func (w Worth) Class() Class {
	switch {
	case w.Unwanted:
		return Garbage
	case w.Kept || w.Copies == 0:
		return w.Needed()
	case !w.Complete:
		return Fragment
	default:
		return Surplus
	}
}

// Needed returns the class that the replica has if the mesh turns out to rely on it.
func (w Worth) Needed() Class {
	if w.Pinned {
		return Protected
	}
	return Wanted
}

// Vouched reports whether enough other holders have confirmed their replicas for this one to be evicted.
// A surplus replica needs Goal confirmations, and a wanted replica needs one.
func (w Worth) Vouched(confirmations int) bool {
	return confirmations >= w.Goal || w.Kept && confirmations > 0
}

// DisplaceBefore returns the value of Request.DisplaceBefore for making room for this image. Wanted replicas
// of other images may be evicted only if the offer allows it, or if this image is under-replicated and no other
// peer has room. Unless this image is pinned, only images used less recently are evicted, so that two images
// cannot evict each other in turn.
func (w Worth) DisplaceBefore(now time.Time, offered bool, roomElsewhere func() bool) time.Time {
	switch {
	case !offered && (w.Copies >= w.Goal || roomElsewhere()):
		return time.Time{}
	case w.Pinned:
		return now.Add(time.Hour)
	default:
		return w.LastUsed
	}
}
