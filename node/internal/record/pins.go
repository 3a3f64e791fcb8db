package record

import (
	"cmp"
	"math"
	"slices"

	"github.com/opencontainers/go-digest"
)

// Everywhere as a number of copies means one on every peer.
const Everywhere = math.MaxInt32

// PinSet is all of one owner's pins. A higher version replaces it whole.
type PinSet struct {
	Owner   string `cbor:"1,keyasint"`
	Version uint64 `cbor:"2,keyasint"`
	Time    Stamp  `cbor:"3,keyasint"`
	Pins    []Pin  `cbor:"4,keyasint,omitempty"`

	unknown unknownFields
}

// Pin demands copies of a digest or, without one, of whatever a tag points at.
type Pin struct {
	Repo   string        `cbor:"1,keyasint"`
	Tag    string        `cbor:"2,keyasint,omitempty"`
	Digest digest.Digest `cbor:"3,keyasint,omitempty"`
	// Copies is 0 for the mesh's default.
	Copies int `cbor:"4,keyasint,omitempty"`
}

// Compare orders pins.
func (p Pin) Compare(o Pin) int {
	return cmp.Or(cmp.Compare(p.Repo, o.Repo), cmp.Compare(p.Tag, o.Tag), cmp.Compare(p.Digest, o.Digest), cmp.Compare(p.Copies, o.Copies))
}

// Name is the pinned image as people write it.
func (p Pin) Name() string {
	name := p.Repo
	if p.Tag != "" {
		name += ":" + p.Tag
	}
	if p.Digest != "" {
		name += "@" + p.Digest.String()
	}
	return name
}

func (s *PinSet) compare(o *PinSet) int {
	return cmp.Or(cmp.Compare(s.Version, o.Version), cmp.Compare(s.Time, o.Time), slices.CompareFunc(s.Pins, o.Pins, Pin.Compare))
}

// merge takes the newer set whole. Two copies of one set pool their unknown fields.
func (s *PinSet) merge(o *PinSet) *PinSet {
	merged := *greater(s, o, (*PinSet).compare)
	if s.compare(o) == 0 {
		merged.unknown = s.unknown.merge(o.unknown)
	}
	return &merged
}

// Demand is what the pins on one image add up to.
type Demand struct {
	// Owners is sorted, and empty for an image without a pin.
	Owners []string `cbor:"Owners"`
	// Copies is the largest number asked for, and Default whether any pin left it open.
	Copies  int  `cbor:"Copies"`
	Default bool `cbor:"Default"`
}

// DemandOf is the demand of one pin.
func DemandOf(owner string, pin Pin) Demand {
	return Demand{Owners: []string{owner}, Copies: pin.Copies, Default: pin.Copies == 0}
}

// Add joins two demands.
func (d Demand) Add(o Demand) Demand {
	if !o.Pinned() {
		return d
	}
	owners := slices.Concat(d.Owners, o.Owners)
	slices.Sort(owners)
	return Demand{Owners: slices.Compact(owners), Copies: max(d.Copies, o.Copies), Default: d.Default || o.Default}
}

// Pinned reports whether there is any pin.
func (d Demand) Pinned() bool { return len(d.Owners) > 0 }

// Wanted is the number of copies to keep: the largest pin, else the default.
func (d Demand) Wanted(byDefault int) int {
	if d.Default || !d.Pinned() {
		return max(d.Copies, byDefault)
	}
	return d.Copies
}
