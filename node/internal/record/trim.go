package record

import (
	"cmp"
	"slices"
)

// Trim removes statuses from an image's record without leaving a tombstone for each. A later one replaces it whole.
//
// Merge carries it and does not apply it, because peers of the first release would send the statuses back. See Trimmed.
type Trim struct {
	// Before drops the statuses that were updated earlier, Except those of these peers, which are sorted.
	Before Timestamp `cbor:"1,keyasint"`
	Except []string  `cbor:"2,keyasint,omitempty"`
}

// compare puts nil first.
func (t *Trim) compare(other *Trim) int {
	if t == nil || other == nil {
		return compareBool(t != nil, other != nil)
	}
	return cmp.Or(cmp.Compare(t.Before, other.Before), slices.Compare(t.Except, other.Except))
}

func (t *Trim) drops(status ReplicaStatus) bool {
	if t == nil || status.Updated >= t.Before {
		return false
	}
	_, excepted := slices.BinarySearch(t.Except, status.Peer)
	return !excepted
}

// OldestStatus is the earliest time that a new status can have and not be dropped.
func (i *Image) OldestStatus() Timestamp {
	if i.Trim == nil {
		return i.ReplicaCutoff
	}
	return max(i.ReplicaCutoff, i.Trim.Before)
}

// TrimTo returns the Trim that leaves only these peers listed. It is dated as early as
// it can be, so that it spares most of the statuses that have not arrived here yet.
func (i *Image) TrimTo(peers []string) *Trim {
	trim := &Trim{Before: i.OldestStatus() + 1, Except: slices.Sorted(slices.Values(peers))}
	for _, status := range i.Replicas {
		if _, kept := slices.BinarySearch(trim.Except, status.Peer); !kept {
			trim.Before = max(trim.Before, status.Updated+1)
		}
	}
	return trim
}

// Trimmed returns the record without the statuses that its Trim drops. That of the peer named self becomes Unlisted.
func (i *Image) Trimmed(self string) *Image {
	if !slices.ContainsFunc(i.Replicas, i.Trim.drops) {
		return i
	}
	trimmed := *i
	trimmed.Replicas = slices.Clone(slices.DeleteFunc(slices.Clone(i.Replicas), i.Trim.drops)) // without the spare capacity
	if i.Lists(self) && !trimmed.Lists(self) {
		return trimmed.WithUnlisted(i.Replica(self))
	}
	return &trimmed
}

// WithUnlisted returns the record with this peer's own status kept out of Replicas. Of two such statuses, the newer stays.
func (i *Image) WithUnlisted(status ReplicaStatus) *Image {
	if i.Unlisted != nil {
		status = status.merge(*i.Unlisted)
	}
	changed := *i
	changed.Unlisted = &status
	if i.Lists(status.Peer) {
		changed.Replicas = slices.DeleteFunc(slices.Clone(i.Replicas), func(listed ReplicaStatus) bool { return listed.Peer == status.Peer })
	}
	return &changed
}

// Listed returns the record with its Unlisted status, if it has one, moved into Replicas.
func (i *Image) Listed() *Image {
	if i.Unlisted == nil {
		return i
	}
	listed := *i
	listed.Unlisted = nil
	listed.Replicas = union(i.Replicas, []ReplicaStatus{*i.Unlisted}, ReplicaStatus.id, ReplicaStatus.merge)
	return &listed
}
