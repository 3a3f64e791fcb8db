package gc

import (
	"testing"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

func TestGoldenConfirmation(t *testing.T) {
	id := record.ImageID{Repo: "docker.io/library/nginx", Digest: digest.FromString("manifest")}
	golden.Call[[]record.ImageID, []bool](t, "copy.confirm", []record.ImageID{id, id}, []bool{true, false})
}
