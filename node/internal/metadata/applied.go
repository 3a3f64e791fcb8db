package metadata

import (
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// applied is an update that has changed an entry. old is empty for a new entry.
type applied struct{ old, update, merged record.Entry }

// message is what other peers are sent. In a small mesh it is the whole entry, which also makes up for earlier losses.
func (a applied) message(view *mesh.View) record.Entry {
	if isLarge(view) {
		return selfContained(a.update, a.merged)
	}
	return a.merged
}

func messagesOf(changes []applied, view *mesh.View) []record.Entry {
	messages := make([]record.Entry, len(changes))
	for i, change := range changes {
		messages[i] = change.message(view)
	}
	return messages
}

// selfContained adds to an image's update what a peer that lacks the record needs to judge the image: without it, the image would look expired.
func selfContained(update, whole record.Entry) record.Entry {
	if update.Image != nil {
		image := *update.Image
		image.LastUsed = whole.Image.LastUsed
		image.EvictedAt = whole.Image.EvictedAt
		image.Visibility = whole.Image.Visibility
		update.Image = &image
	}
	return update
}

// oldImage is empty for a new record.
func (a applied) oldImage() *record.Image {
	if a.old.Image == nil {
		return &record.Image{}
	}
	return a.old.Image
}

// evicted, sought and listed are for an image's entry. They report whether the update brought that about.
func (a applied) evicted() bool {
	image := a.merged.Image
	return image.Tombstoned() && image.EvictedAt > a.oldImage().EvictedAt && isRecent(image.EvictedAt)
}

func (a applied) sought() bool {
	return a.merged.Image.SoughtAt > a.oldImage().SoughtAt && isRecent(a.merged.Image.SoughtAt)
}

func (a applied) listed(peer string) bool {
	has := func(image *record.Image) bool { return image.Lists(peer) && image.Replica(peer).Present }
	return has(a.merged.Image) && !has(a.oldImage())
}

// mustBeSeenAtOnce is false for an update that only repeats, with a later time, what the entry said already.
func (a applied) mustBeSeenAtOnce() bool {
	switch {
	case a.old.Tag != nil:
		return a.old.Tag.Head().Digest != a.merged.Tag.Head().Digest
	case a.old.Image != nil:
		later := *a.old.Image
		later.LastUsed = a.merged.Image.LastUsed
		return a.old.Image.Tombstoned() || record.Entry{Repo: a.old.Repo, Image: &later}.Hashes() != a.merged.Hashes()
	default:
		return true
	}
}

// listedPeers names the listed peers that have any part of an image, which may be nil.
func listedPeers(image *record.Image) []string {
	if image == nil {
		return nil
	}
	peers := make([]string, 0, len(image.Replicas))
	for _, status := range image.Replicas {
		if status.Present {
			peers = append(peers, status.Peer)
		}
	}
	return slices.Clip(peers)
}
