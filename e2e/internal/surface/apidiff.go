package surface

import (
	"context"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
)

// GoAPIBreaks runs the program apidiff over the importable packages of a module in two source trees, and returns the incompatible changes.
// Those include the values of constants, such as the problem codes. It writes one file to the directory scratch.
func GoAPIBreaks(ctx context.Context, apidiff, module, release, current, scratch string) ([]string, error) {
	exported := filepath.Join(scratch, "release.api")
	write := exec.CommandContext(ctx, apidiff, "-m", "-w", exported, module)
	write.Dir = release
	if _, err := proc.Output(netlab.Local(), write); err != nil {
		return nil, err
	}
	compare := exec.CommandContext(ctx, apidiff, "-m", "-incompatible", exported, module)
	compare.Dir = current
	report, err := proc.Output(netlab.Local(), compare)
	return strings.FieldsFunc(report, func(r rune) bool { return r == '\n' }), err
}
