package metadata

import (
	"slices"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// smallMesh is the most live peers with which every replica is listed, and every peer calls all shard owners.
	smallMesh = 32
	// samplePerOwner is how many replicas each shard owner lists, from among the peers that it is the home owner of.
	// The owners then need not agree on the sample, however many peers ask at once.
	samplePerOwner = 3
	// partialPerOwner is the same for replicas that are not complete, which cannot stand in for those that are.
	partialPerOwner = 1
)

func isLarge(view *mesh.View) bool { return len(view.Live) > smallMesh }

// usesHomeOwners reports whether each peer deals with one of a shard's owners, which deals with the other four.
func usesHomeOwners(view *mesh.View) bool {
	return isLarge(view) && view.Shared.Has(capability.SampledRecords)
}

// ownersFor returns the responsive shard owners in the order in which a peer turns to them. The first is its home owner.
func ownersFor(peer string, owners []string, view *mesh.View) []string {
	return responsive(view, rank.Order(peer, owners))
}

// homeOwner is empty if no owner is responsive.
func homeOwner(peer string, owners []string, view *mesh.View) string {
	if ordered := ownersFor(peer, owners, view); len(ordered) > 0 {
		return ordered[0]
	}
	return ""
}

// substitutes names the listed peers that can be relied on for all that a replica has.
func substitutes(image *record.Image, replica record.ReplicaStatus, view *mesh.View) []string {
	marks := strings.Split(replica.Platforms, ",")
	var peers []string
	for _, listed := range image.Replicas {
		hasAsMuch := listed.Present && (!replica.CoversAny() || listed.Covers(marks...))
		if member := view.Member(listed.Peer); hasAsMuch && !listed.Migrating && member.Live() && !member.Draining {
			peers = append(peers, listed.Peer)
		}
	}
	return peers
}

// sampleHasRoom reports whether an unlisted replica should be listed.
func sampleHasRoom(image *record.Image, replica record.ReplicaStatus, owners []string, view *mesh.View) bool {
	if !replica.Present || image.Tombstoned() {
		return false
	}
	// Suspicion is left out, since peers differ on it.
	home := rank.First(replica.Peer, owners, 1)
	hasOtherHome := func(peer string) bool { return !slices.Equal(rank.First(peer, owners, 1), home) }
	taken := len(slices.DeleteFunc(substitutes(image, replica, view), hasOtherHome))
	if replica.CoversAny() {
		return taken < samplePerOwner
	}
	return taken < partialPerOwner
}

// isVital reports whether the mesh needs an unlisted replica, as far as its peer knows: no listed peer is left, or the mesh is small
// and lists every replica. While one is left, repair makes more from that one, and the thousands that may be unlisted need not call.
func isVital(image *record.Image, view *mesh.View) bool {
	return !isLarge(view) || !image.Tombstoned() && len(substitutes(image, *image.Unlisted, view)) == 0
}
