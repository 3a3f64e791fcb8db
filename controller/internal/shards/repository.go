package shards

import (
	"fmt"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// maxAge is how long a repository in which nothing changes goes without being checked.
const maxAge = 30 * time.Second

// repository is one that the mesh has or that the cluster needs.
type repository struct {
	name string
	// source is the owner to read it from, or nil if none lists it.
	source *owner
	// version is that of images, and empty if there are none.
	version string
	images  []api.Image
	// demands is a checksum of the demands for its images, and 0 if there are none.
	demands uint64
	// changedAt is when its images, demands or source last changed, or a holder left.
	// searchedAt is when it was last looked for on its likely owners.
	changedAt, searchedAt time.Time
}

// isDue reports whether to check the repository again. A change is often followed by others, so the interval starts short after each.
func (r *repository) isDue(checkedAt, now time.Time) bool {
	return now.Sub(checkedAt) >= min(checkedAt.Sub(r.changedAt), maxAge)
}

// sumByRepository returns checksums that do not depend on the order of the demands.
func sumByRepository(demands []usage.Demand) map[string]uint64 {
	sums := map[string]uint64{}
	var text []byte
	for i := range demands {
		d := &demands[i]
		text = fmt.Appendln(text[:0], d.Namespace, d.Image.Tag, string(d.Image.Digest), d.Pods, d.Pulling, d.Set, d.Replicas, d.OverCap)
		sums[d.Image.Repository.String()] += xxhash.Sum64(text)
	}
	return sums
}
