package record

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
)

// Visibility says who may read an image without asking upstream. A merge keeps the higher value.
type Visibility uint8

// The visibilities. Unknown is treated as private.
const (
	Unknown Visibility = iota
	Private
	Public // an anonymous request for it has succeeded
)

// ImageID names an image.
type ImageID struct {
	Repo   string        `cbor:"Repo"`
	Digest digest.Digest `cbor:"Digest"`
}

func (id ImageID) String() string { return id.Repo + "@" + id.Digest.String() }

// Key returns the key of the image's entry.
func (id ImageID) Key() Key { return Key{id.Repo, KindImage, id.Digest.String()} }

// Compare orders images by repository, then by digest.
func (id ImageID) Compare(other ImageID) int {
	return cmp.Or(cmp.Compare(id.Repo, other.Repo), cmp.Compare(id.Digest, other.Digest))
}

// Image is the record of one digest within one repository.
type Image struct {
	Root Item `cbor:"1,keyasint"`
	// Listings has one entry for each manifest that has been read, including the root, sorted by digest.
	Listings   []Listing  `cbor:"2,keyasint,omitempty"`
	Visibility Visibility `cbor:"3,keyasint,omitempty"`
	// Replicas has the statuses of the listed peers, sorted by peer. In a small mesh those are all that have or had the image.
	// In a large one they are the wanted holders and a sample of the others.
	Replicas []ReplicaStatus `cbor:"4,keyasint,omitempty"`
	// ReplicaCutoff drops the statuses that are older, so that those of removed peers do not pile up.
	ReplicaCutoff Timestamp `cbor:"5,keyasint,omitempty"`
	LastUsed      Timestamp `cbor:"6,keyasint,omitempty"`
	// EvictedAt is a tombstone while it is later than LastUsed.
	EvictedAt Timestamp `cbor:"7,keyasint,omitempty"`
	// NotFoundAt is when upstream last said that it has no such image, and FoundAt when it had the image again after that.
	NotFoundAt Timestamp `cbor:"8,keyasint,omitempty"`
	FoundAt    Timestamp `cbor:"9,keyasint,omitempty"`
	// Absences are the listed items that the image's source lacks, sorted by digest. They are part of SchemaAbsences.
	Absences []Absence `cbor:"10,keyasint,omitempty"`
	// Trim drops statuses from Replicas. It is part of SchemaSamples.
	Trim *Trim `cbor:"11,keyasint,omitempty"`
	// SoughtAt is when a shard owner last asked the unlisted replicas to list themselves. It is part of SchemaSamples.
	SoughtAt Timestamp `cbor:"12,keyasint,omitempty"`

	// Unlisted is this peer's own status while Replicas has none for it. It is never sent or hashed.
	Unlisted *ReplicaStatus `cbor:"-"`

	unknown unknownFields
}

// ReplicaStatus is what one peer reports about its replica of an image. Only that peer writes it.
type ReplicaStatus struct {
	Peer    string    `cbor:"1,keyasint"`
	Updated Timestamp `cbor:"2,keyasint"`
	// Present is true while the peer has any part of the image.
	Present bool `cbor:"3,keyasint,omitempty"`
	// Platforms are those for which the peer has all content, sorted and joined with commas.
	// If the replica has the image's extras too, their ExtrasMark follows.
	Platforms string `cbor:"4,keyasint,omitempty"`
	// Migrating asks for the replica to be made on another peer, because this one is short of space.
	Migrating bool `cbor:"5,keyasint,omitempty"`
}

// Covers reports whether the replica is complete for all these platforms. It is false for an empty list.
func (r ReplicaStatus) Covers(platforms ...string) bool {
	for _, wanted := range platforms {
		found := false
		for held := range strings.SplitSeq(r.Platforms, ",") {
			found = found || held == wanted
		}
		if !found {
			return false
		}
	}
	return r.Present && len(platforms) > 0
}

// CoversAny reports whether the replica is complete for at least one platform.
func (r ReplicaStatus) CoversAny() bool { return r.Platforms != "" }

// IsPresent returns Present, for use as a predicate.
func (r ReplicaStatus) IsPresent() bool { return r.Present }

func (r ReplicaStatus) id() string { return r.Peer }

func (r ReplicaStatus) compare(other ReplicaStatus) int {
	return cmp.Or(cmp.Compare(r.Updated, other.Updated), compareBool(r.Present, other.Present),
		cmp.Compare(r.Platforms, other.Platforms), compareBool(r.Migrating, other.Migrating))
}

func (r ReplicaStatus) merge(other ReplicaStatus) ReplicaStatus {
	return greater(r, other, ReplicaStatus.compare)
}

// Replica returns a peer's status, listed or not. It is not Present if none is known.
func (i *Image) Replica(peer string) ReplicaStatus {
	if status, found := find(i.Replicas, peer, ReplicaStatus.id); found {
		return status
	}
	if i.Unlisted != nil && i.Unlisted.Peer == peer {
		return *i.Unlisted
	}
	return ReplicaStatus{Peer: peer}
}

// Lists reports whether Replicas has a status for the peer.
func (i *Image) Lists(peer string) bool {
	_, found := find(i.Replicas, peer, ReplicaStatus.id)
	return found
}

// Statuses returns the listed statuses, followed by the unlisted one if there is one.
func (i *Image) Statuses() []ReplicaStatus {
	if i.Unlisted == nil {
		return i.Replicas
	}
	return append(slices.Clip(i.Replicas), *i.Unlisted)
}

// Tombstoned reports whether the image was evicted and has not been used since.
func (i *Image) Tombstoned() bool { return i.EvictedAt > i.LastUsed }

// UsedUpdate returns the update that records a use of the image. It also cancels a tombstone.
func (i *Image) UsedUpdate(now time.Time) *Image {
	return &Image{Root: i.Root, LastUsed: max(i.LastUsed, i.EvictedAt).Next(now)}
}

// GoneUpstream reports whether upstream lacked the image when last asked.
func (i *Image) GoneUpstream() bool { return i.NotFoundAt > i.FoundAt }

// Merge combines two versions of an image's record. A nil update leaves the record as it is.
func (i *Image) Merge(update *Image) *Image {
	if update == nil {
		return i
	}
	merged := &Image{
		Root:          i.Root.merge(update.Root),
		Listings:      union(i.Listings, update.Listings, Listing.id, Listing.merge),
		Visibility:    max(i.Visibility, update.Visibility),
		Replicas:      union(i.Replicas, update.Replicas, ReplicaStatus.id, ReplicaStatus.merge),
		ReplicaCutoff: max(i.ReplicaCutoff, update.ReplicaCutoff),
		LastUsed:      max(i.LastUsed, update.LastUsed),
		EvictedAt:     max(i.EvictedAt, update.EvictedAt),
		NotFoundAt:    max(i.NotFoundAt, update.NotFoundAt),
		FoundAt:       max(i.FoundAt, update.FoundAt),
		Absences:      union(i.Absences, update.Absences, Absence.id, Absence.merge),
		Trim:          greater(i.Trim, update.Trim, (*Trim).compare),
		SoughtAt:      max(i.SoughtAt, update.SoughtAt),
		Unlisted:      cmp.Or(i.Unlisted, update.Unlisted),
		unknown:       i.unknown.merge(update.unknown),
	}
	merged.Replicas = slices.DeleteFunc(merged.Replicas, func(r ReplicaStatus) bool { return r.Updated < merged.ReplicaCutoff })
	return merged
}
