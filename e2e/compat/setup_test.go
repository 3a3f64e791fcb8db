//go:build e2e

package compat

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/surface"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/version"
)

const (
	mib = 1 << 20
	// waitTimeout is far longer than any step takes.
	waitTimeout = time.Minute
)

// compareSurfaces observes each release and the checkout in the same way, and fails for what was removed or changed.
func compareSurfaces(t *testing.T, observe func(t *testing.T, observed, release version.Version) surface.Surface) {
	version.EachRelease(t, func(t *testing.T, release, checkout version.Version) {
		surface.Check(t, observe(t, release, release), observe(t, checkout, release))
	})
}

func await(t *testing.T, check func(context.Context) error) {
	t.Helper()
	require.NoError(t, poll.Until(t.Context(), waitTimeout, check))
}

// shell runs programs in an empty home directory, with no variables but those given.
type shell struct {
	t    *testing.T
	host *netlab.Host
	home string
	env  []string
}

func newShell(t *testing.T, host *netlab.Host) shell {
	return shell{t: t, host: host, home: t.TempDir()}
}

func (s shell) with(env ...string) shell {
	s.env = env
	return s
}

type result struct {
	stdout, stderr string
	exitCode       int
}

func (s shell) command(ctx context.Context, program string, arguments ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, arguments...)
	cmd.Dir = s.home
	cmd.Env = append([]string{"HOME=" + s.home, "PATH=" + os.Getenv("PATH")}, s.env...)
	return cmd
}

func (s shell) run(program string, arguments ...string) result {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), waitTimeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := s.command(ctx, program, arguments...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	require.NoError(s.t, s.host.Do(cmd.Start))
	err := cmd.Wait()
	require.NoError(s.t, ctx.Err(), "%s did not end", cmd)
	if _, exited := errors.AsType[*exec.ExitError](err); !exited {
		require.NoError(s.t, err)
	}
	return result{stdout: stdout.String(), stderr: stderr.String(), exitCode: cmd.ProcessState.ExitCode()}
}

// output fails the test unless the program succeeds.
func (s shell) output(program string, arguments ...string) string {
	s.t.Helper()
	ran := s.run(program, arguments...)
	require.Zero(s.t, ran.exitCode, "%s %q: %s%s", program, arguments, ran.stdout, ran.stderr)
	return ran.stdout
}
