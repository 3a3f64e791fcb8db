package replication

import (
	"testing"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/internal/planner"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

func TestGoldenOffers(t *testing.T) {
	root := record.Item{Digest: digest.FromString("manifest"), Size: 400, MediaType: "application/vnd.oci.image.manifest.v1+json"}
	image := record.Entry{Repo: "docker.io/library/nginx", Image: &record.Image{Root: root}}
	golden.Call[[]offer, []planner.Reply](t, "copy.offer",
		[]offer{{Image: image, Replicas: 2, Displace: true}, {Image: image, Replicas: planner.Balancing}},
		[]planner.Reply{planner.Accepted, planner.Busy, planner.NoRoom, planner.CannotFetch})
}
