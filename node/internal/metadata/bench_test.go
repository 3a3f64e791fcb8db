package metadata

import (
	"fmt"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

// BenchmarkMergeAndHash is what one change of a replica status costs a follower, for an image of 20 layers.
func BenchmarkMergeAndHash(b *testing.B) {
	for _, listed := range []int{sampleSize + 3, 5000} {
		b.Run(fmt.Sprint(listed, "-listed"), func(b *testing.B) {
			e := image(1, time.Unix(1e9, 0))
			listing := record.Listing{Of: e.Image.Root.Digest}
			for i := range 20 {
				listing.Items = append(listing.Items, record.Item{Digest: digest.FromString(fmt.Sprint(i)), Size: 1 << 20, Verified: true})
			}
			e.Image.Listings = []record.Listing{listing}
			for i := range listed {
				name := fmt.Sprintf("ip-10-0-%06d.eu-west-1.compute.internal", i)
				e.Image.Replicas = append(e.Image.Replicas, record.ReplicaStatus{Peer: name, Updated: 1e12, Present: true, Platforms: testPlatform})
			}
			update := image(1, time.Unix(1e9, 0), e.Image.Replicas[0])
			for b.Loop() {
				record.Merge(e, update).Hashes()
			}
			b.ReportMetric(float64(len(e.Encode())), "record-bytes")
		})
	}
}
