package record

import (
	"cmp"
	"math"
	"slices"

	"github.com/opencontainers/go-digest"
)

// Everywhere as a number of replicas means one on every peer.
const Everywhere = math.MaxInt32

// PinSet is all of one owner's pins. A higher version replaces it whole.
type PinSet struct {
	Owner   string    `cbor:"1,keyasint"`
	Version uint64    `cbor:"2,keyasint"`
	Time    Timestamp `cbor:"3,keyasint"`
	Pins    []Pin     `cbor:"4,keyasint,omitempty"`

	unknown unknownFields
}

// Pin demands replicas of a digest or, without one, of whatever a tag points at.
type Pin struct {
	Repo   string        `cbor:"1,keyasint"`
	Tag    string        `cbor:"2,keyasint,omitempty"`
	Digest digest.Digest `cbor:"3,keyasint,omitempty"`
	// Replicas is 0 for the mesh's default.
	Replicas int `cbor:"4,keyasint,omitempty"`
}

// Compare orders pins.
func (p Pin) Compare(other Pin) int {
	return cmp.Or(cmp.Compare(p.Repo, other.Repo), cmp.Compare(p.Tag, other.Tag),
		cmp.Compare(p.Digest, other.Digest), cmp.Compare(p.Replicas, other.Replicas))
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

func (s *PinSet) compare(other *PinSet) int {
	return cmp.Or(cmp.Compare(s.Version, other.Version), cmp.Compare(s.Time, other.Time),
		slices.CompareFunc(s.Pins, other.Pins, Pin.Compare))
}

// merge takes the newer set whole. Two copies of one set pool their unknown fields.
func (s *PinSet) merge(other *PinSet) *PinSet {
	merged := *greater(s, other, (*PinSet).compare)
	if s.compare(other) == 0 {
		merged.unknown = s.unknown.merge(other.unknown)
	}
	return &merged
}

// Demand is what the pins on one image add up to.
type Demand struct {
	// Owners is sorted, and empty for an image without a pin.
	Owners []string `cbor:"Owners"`
	// Replicas is the largest number asked for, and Default whether any pin asks for the mesh's default.
	Replicas int  `cbor:"Copies"`
	Default  bool `cbor:"Default"`
}

// DemandOf is the demand of one pin.
func DemandOf(owner string, pin Pin) Demand {
	return Demand{Owners: []string{owner}, Replicas: pin.Replicas, Default: pin.Replicas == 0}
}

// Add joins two demands.
func (d Demand) Add(other Demand) Demand {
	if !other.Pinned() {
		return d
	}
	owners := slices.Concat(d.Owners, other.Owners)
	slices.Sort(owners)
	return Demand{Owners: slices.Compact(owners), Replicas: max(d.Replicas, other.Replicas), Default: d.Default || other.Default}
}

// Pinned reports whether there is any pin.
func (d Demand) Pinned() bool { return len(d.Owners) > 0 }

// Wanted is the number of replicas to keep: the largest pin, else the default.
func (d Demand) Wanted(byDefault int) int {
	if d.Default || !d.Pinned() {
		return max(d.Replicas, byDefault)
	}
	return d.Replicas
}
