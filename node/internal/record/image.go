package record

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// Visibility says who may read an image without asking upstream. It only ever rises.
type Visibility uint8

// The visibilities. Unknown is treated as private.
const (
	Unknown Visibility = iota
	Private
	Public // an anonymous request for it has succeeded
)

// Image is one digest within one repository.
type Image struct {
	Root Item `cbor:"1,keyasint"`
	// Listings are the manifests that have been read, the root's among them.
	Listings   []Listing  `cbor:"2,keyasint,omitempty"`
	Visibility Visibility `cbor:"3,keyasint,omitempty"`
	Claims     []Claim    `cbor:"4,keyasint,omitempty"`
	// ClaimFloor voids the claims before it, so that those of long-gone peers do not pile up.
	ClaimFloor Stamp `cbor:"5,keyasint,omitempty"`
	LastUsed   Stamp `cbor:"6,keyasint,omitempty"`
	// Evicted is a tombstone while it is later than LastUsed.
	Evicted Stamp `cbor:"7,keyasint,omitempty"`
	// Missed is when upstream last said that it has no such image, and Found when it then had it again.
	Missed Stamp `cbor:"8,keyasint,omitempty"`
	Found  Stamp `cbor:"9,keyasint,omitempty"`
	// Absences are the listed items that the image's source lacks, sorted by digest. They are part of SchemaAbsences.
	Absences []Absence `cbor:"10,keyasint,omitempty"`

	unknown unknownFields
}

// Claim is one peer's word on its copy. Only that peer writes it.
type Claim struct {
	Peer  string `cbor:"1,keyasint"`
	Stamp Stamp  `cbor:"2,keyasint"`
	// Present is false once the peer has given the image up.
	Present bool `cbor:"3,keyasint,omitempty"`
	// Platforms are those whose content is all there, sorted and joined with commas.
	// If the replica has the image's extras too, their ExtrasMark follows.
	Platforms string `cbor:"4,keyasint,omitempty"`
	// Leaving asks for the copy to be made elsewhere, because the peer is short of space.
	Leaving bool `cbor:"5,keyasint,omitempty"`
}

// Covers reports whether the copy is complete for all these platforms, of which there must be one.
func (c Claim) Covers(platforms []string) bool {
	for _, wanted := range platforms {
		found := false
		for held := range strings.SplitSeq(c.Platforms, ",") {
			found = found || held == wanted
		}
		if !found {
			return false
		}
	}
	return c.Present && len(platforms) > 0
}

func (c Claim) compare(o Claim) int {
	return cmp.Or(cmp.Compare(c.Stamp, o.Stamp), compareBool(c.Present, o.Present),
		cmp.Compare(c.Platforms, o.Platforms), compareBool(c.Leaving, o.Leaving))
}

// Claim returns a peer's claim, which is not Present if it has made none.
func (i *Image) Claim(peer string) Claim {
	at, found := slices.BinarySearchFunc(i.Claims, peer, func(c Claim, peer string) int { return cmp.Compare(c.Peer, peer) })
	if !found {
		return Claim{Peer: peer}
	}
	return i.Claims[at]
}

// Tombstoned reports whether the image was evicted and has not been used since.
func (i *Image) Tombstoned() bool { return i.Evicted > i.LastUsed }

// Used returns the update that notes a use, which also lifts a tombstone.
func (i *Image) Used(now time.Time) *Image {
	return &Image{Root: i.Root, LastUsed: max(i.LastUsed, i.Evicted).Next(now)}
}

// GoneUpstream reports whether upstream lacked the image when last asked.
func (i *Image) GoneUpstream() bool { return i.Missed > i.Found }

func (i *Image) merge(o *Image) *Image {
	merged := &Image{
		Root:       i.Root.merge(o.Root),
		Listings:   union(i.Listings, o.Listings, Listing.id, Listing.merge),
		Visibility: max(i.Visibility, o.Visibility),
		ClaimFloor: max(i.ClaimFloor, o.ClaimFloor),
		LastUsed:   max(i.LastUsed, o.LastUsed),
		Evicted:    max(i.Evicted, o.Evicted),
		Missed:     max(i.Missed, o.Missed),
		Found:      max(i.Found, o.Found),
		Absences:   union(i.Absences, o.Absences, Absence.id, Absence.merge),
		unknown:    i.unknown.merge(o.unknown),
	}
	claims := union(i.Claims, o.Claims, func(c Claim) string { return c.Peer }, func(a, b Claim) Claim { return greater(a, b, Claim.compare) })
	merged.Claims = slices.DeleteFunc(claims, func(c Claim) bool { return c.Stamp < merged.ClaimFloor })
	return merged
}
