package wave

import "cmp"

// Ticket is a download's place in its wave. Bytes flow only from smaller
// tickets to larger ones, or from a peer that has no parent, so chains have no
// cycles even when the coordinator changes or two of them disagree.
type Ticket struct {
	// Zone numbers the zones in the order they joined, which keeps each zone's
	// downloads next to each other in a chain. It is 0 until a ticket is issued.
	Zone uint32 `cbor:"Zone"`
	// Start is the coordinator's time of issue, in nanoseconds.
	Start int64  `cbor:"Start"`
	Peer  string `cbor:"Peer"`
}

// rear is the Zone of those who stand behind every zone.
const rear = 1 << 31

// Issued reports whether t is a real ticket.
func (t Ticket) Issued() bool { return t.Zone != 0 }

// Compare orders tickets.
func (t Ticket) Compare(other Ticket) int {
	return cmp.Or(cmp.Compare(t.Zone, other.Zone), cmp.Compare(t.Start, other.Start), cmp.Compare(t.Peer, other.Peer))
}

// MayServe is the rule by which an unfinished download accepts a child. The
// parent applies it again, and cuts children off, whenever its ticket changes or
// it loses the lease.
func MayServe(parent Ticket, holdsLease bool, child Ticket) bool {
	return holdsLease || parent.Issued() && parent.Compare(child) < 0
}
