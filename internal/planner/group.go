package planner

import (
	"math/bits"
	"strconv"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	// groupSize is the most images that a group has on average. All peers must use the same.
	groupSize = 32
	// moveInterval is the average time between two moves of a large repository's images.
	moveInterval = time.Second
)

// Group is the part of a repository that an image is placed with. The images of a group share their places,
// so their common layers are stored once for each replica. The zero Group is a whole repository.
type Group struct {
	Index uint64
	// Delay is added to the wait before the image moves, so that a large repository does not move all at once.
	Delay time.Duration
}

// Groups returns the number of groups in a repository of so many images. It is a
// power of two, so it seldom changes, and half of the images keep their group when it does.
func Groups(images int) uint64 { return 1 << bits.Len(uint(max(images-1, 0)/groupSize)) }

// GroupOf returns the group of an image in a repository of so many images.
func GroupOf(digest string, images int) Group {
	groups := Groups(images)
	if groups == 1 {
		return Group{}
	}
	hash := uint64(rank.KeyOf(digest))
	return Group{Index: hash % groups, Delay: time.Duration((hash>>32)%(groups*groupSize)) * moveInterval}
}

// Key is what peers are ranked by for the group. The first group has the repository's own places.
func (g Group) Key(repo string) string {
	if g.Index == 0 {
		return repo
	}
	return repo + "#" + strconv.FormatUint(g.Index, 10)
}
