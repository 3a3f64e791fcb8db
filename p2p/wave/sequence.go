package wave

import "cmp"

// Ticket is a download's sequence number in its tree. Bytes flow only from smaller
// numbers to larger ones, or from a peer that has no parent, so chains have no
// cycles even when the coordinator changes or two of them disagree.
type Ticket struct {
	// Zone numbers the zones in the order they joined, which keeps each zone's
	// downloads next to each other in a chain. It is 0 until a sequence number is issued.
	Zone uint32 `cbor:"Zone"`
	// Start is the coordinator's time of issue, in nanoseconds.
	Start int64  `cbor:"Start"`
	Peer  string `cbor:"Peer"`
}

// rearZone is the Zone of the downloads that come after all zones.
const rearZone = 1 << 31

// Issued reports whether a coordinator has assigned t.
func (t Ticket) Issued() bool { return t.Zone != 0 }

// Compare orders sequence numbers.
func (t Ticket) Compare(other Ticket) int {
	return cmp.Or(cmp.Compare(t.Zone, other.Zone), cmp.Compare(t.Start, other.Start), cmp.Compare(t.Peer, other.Peer))
}

// MayServe reports whether an unfinished download may accept a child. Whenever the parent's
// sequence number changes or it loses the lease, it checks again and disconnects the children that fail.
func MayServe(parent Ticket, holdsLease bool, child Ticket) bool {
	return holdsLease || parent.Issued() && parent.Compare(child) < 0
}
