package space

import (
	"testing"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
)

func TestGoldenConfirmation(t *testing.T) {
	id := inventory.ID{Repo: "docker.io/library/nginx", Digest: digest.FromString("manifest")}
	golden.Call[[]inventory.ID, []bool](t, "copy.confirm", []inventory.ID{id, id}, []bool{true, false})
}
