package record

import (
	"bytes"
	"cmp"
)

// MaxListSize bounds a tag list or a referrers index that is kept for outages.
const MaxListSize = 1 << 20

// List is upstream's last response to one credential for a tag list or for referrers.
type List struct {
	ID      string    `cbor:"1,keyasint"`
	Updated Timestamp `cbor:"2,keyasint"`
	// Status is upstream's HTTP status: 200, 404, or 403 for a rejected credential, which invalidates the list.
	Status int    `cbor:"3,keyasint"`
	Body   []byte `cbor:"4,keyasint,omitempty"`

	unknown unknownFields
}

func (l *List) compare(other *List) int {
	return cmp.Or(cmp.Compare(l.Updated, other.Updated), cmp.Compare(l.Status, other.Status), bytes.Compare(l.Body, other.Body))
}

// merge takes the newer list whole. Two copies of one list pool their unknown fields.
func (l *List) merge(other *List) *List {
	merged := *greater(l, other, (*List).compare)
	if l.compare(other) == 0 {
		merged.unknown = l.unknown.merge(other.unknown)
	}
	return &merged
}
