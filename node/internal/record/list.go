package record

import (
	"bytes"
	"cmp"
)

// MaxListSize bounds a tag list or a referrers index that is kept for outages.
const MaxListSize = 1 << 20

// List is upstream's last answer to one reader for a tag list or for referrers.
type List struct {
	ID    string `cbor:"1,keyasint"`
	Stamp Stamp  `cbor:"2,keyasint"`
	// Status is upstream's: 200, 404, or a refusal, which voids the list.
	Status int    `cbor:"3,keyasint"`
	Body   []byte `cbor:"4,keyasint,omitempty"`

	unknown unknownFields
}

func (l *List) compare(o *List) int {
	return cmp.Or(cmp.Compare(l.Stamp, o.Stamp), cmp.Compare(l.Status, o.Status), bytes.Compare(l.Body, o.Body))
}

// merge takes the newer list whole. Two copies of one list pool their unknown fields.
func (l *List) merge(o *List) *List {
	merged := *greater(l, o, (*List).compare)
	if l.compare(o) == 0 {
		merged.unknown = l.unknown.merge(o.unknown)
	}
	return &merged
}
