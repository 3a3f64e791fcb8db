package mesh

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
)

// Build compiles kuik-peer into dir and returns its path. The variable E2E_PEER names another build to use.
func Build(ctx context.Context, dir string) (string, error) {
	if prebuilt := os.Getenv("E2E_PEER"); prebuilt != "" {
		return filepath.Abs(prebuilt)
	}
	binary := filepath.Join(dir, "kuik-peer")
	_, err := proc.Output(netlab.Local(),
		exec.CommandContext(ctx, "go", "build", "-o", binary, "github.com/kuik-mesh/kuik-mesh/cmd/kuik-peer"))
	return binary, err
}
