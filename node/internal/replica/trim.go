package replica

import (
	"cmp"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// A record that has maxSurplusStatuses more statuses than the image has wanted replicas is trimmed to keptSurplusStatuses more.
const (
	maxSurplusStatuses  = 32
	keptSurplusStatuses = 16
)

// trimIfOversized drops the least useful statuses from an image's record. Only the peer whose status is the most useful does so.
func (l *Local) trimIfOversized(id record.ImageID) {
	image := l.records.Image(id)
	view := l.members.View()
	self := l.members.Name()
	if image == nil || len(image.Replicas) <= maxSurplusStatuses || !image.Lists(self) || !view.Shared.Has(capability.SampledRecords) {
		return
	}
	wanted := min(l.assessor.records.Demand(id.Repo, image).Wanted(l.assessor.policy.Replicas), len(view.Live))
	if len(image.Replicas) <= wanted+maxSurplusStatuses {
		return
	}
	peers := byUsefulness(image.Replicas, l.assessor.Assess(id.Repo, image).Plan.Keep, view)
	if peers[0] == self {
		update := &record.Image{Root: image.Root, Trim: image.TrimTo(peers[:wanted+keptSurplusStatuses])}
		l.records.Write(record.Entry{Repo: id.Repo, Image: update})
	}
}

// usefulness says how much a status is worth keeping, most first.
type usefulness uint8

const (
	wantedHolder usefulness = iota
	liveHolder
	livePartial
	// A holder that is away may return, and its status is all that shows the image to exist if no other is live.
	absentHolder
	useless
)

// byUsefulness orders the peers of some statuses, most useful first and then newest first.
func byUsefulness(statuses []record.ReplicaStatus, wantedHolders []string, view *mesh.View) []string {
	wantedHolders = slices.Sorted(slices.Values(wantedHolders))
	usefulnessOf := func(status record.ReplicaStatus) usefulness {
		_, wanted := slices.BinarySearch(wantedHolders, status.Peer)
		switch live := view.Member(status.Peer).Live(); {
		case wanted:
			return wantedHolder
		case status.CoversAny() && live:
			return liveHolder
		case status.Present && live:
			return livePartial
		case status.CoversAny():
			return absentHolder
		default:
			return useless
		}
	}
	ordered := slices.SortedFunc(slices.Values(statuses), func(a, b record.ReplicaStatus) int {
		return cmp.Or(cmp.Compare(usefulnessOf(a), usefulnessOf(b)), cmp.Compare(b.Updated, a.Updated), cmp.Compare(a.Peer, b.Peer))
	})
	peers := make([]string, len(ordered))
	for i, status := range ordered {
		peers[i] = status.Peer
	}
	return peers
}
