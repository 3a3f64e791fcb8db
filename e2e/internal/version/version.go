// Package version provides the source and the programs of each release, taken from git history, and those of the checkout.
package version

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/tools"
)

// Releases has the commit of every release that the checkout must stay compatible with, one on each line.
const Releases = `
6233b0b9bd2bfad2a736192118dd2a09c7280d82
`

// Version is a source tree and the programs that were built from it.
type Version struct {
	// Name is "checkout", or a release's short commit. The programs report it as their version.
	Name string
	// Source is the module's root directory, and Bin the directory of its programs.
	Source, Bin string
}

// Program returns the path of one of the version's programs.
func (v Version) Program(name string) string { return filepath.Join(v.Bin, name) }

// Chart returns the directory of the version's Helm chart.
func (v Version) Chart() string { return filepath.Join(v.Source, "charts", "kuik-mesh") }

// EachRelease runs test once for each release, as a subtest.
//
// Programs are built into directories that outlast the test, so that go build links them again only when they have changed.
func EachRelease(t *testing.T, test func(t *testing.T, release, checkout Version)) {
	t.Helper()
	ctx := t.Context()
	moduleFile, err := output(ctx, ".", "go", "env", "GOMOD")
	require.NoError(t, err)
	root := filepath.Dir(strings.TrimSpace(moduleFile))
	checkout := Version{Name: "checkout", Source: root, Bin: filepath.Join(root, "bin", "compat")}
	require.NoError(t, checkout.build(ctx))
	cache, err := tools.Directory()
	require.NoError(t, err)
	for commit := range strings.FieldsSeq(Releases) {
		t.Run(commit[:7], func(t *testing.T) {
			source := filepath.Join(cache, "release-"+commit)
			release := Version{Name: commit[:7], Source: source, Bin: filepath.Join(source, "bin")}
			require.NoError(t, unpack(ctx, root, commit, source))
			require.NoError(t, release.build(ctx))
			test(t, release, checkout)
		})
	}
}

// EachDirection runs test twice for each release, as subtests: from the release to the checkout, and back.
func EachDirection(t *testing.T, test func(t *testing.T, from, to Version)) {
	t.Helper()
	EachRelease(t, func(t *testing.T, release, checkout Version) {
		t.Run("FromRelease", func(t *testing.T) { test(t, release, checkout) })
		t.Run("ToRelease", func(t *testing.T) { test(t, checkout, release) })
	})
}

func (v Version) build(ctx context.Context) error {
	_, err := output(ctx, v.Source, "go", "build", "-buildvcs=false", "-ldflags", "-X main.version="+v.Name, "-o", v.Bin+"/", "./cmd/...")
	return err
}

// unpack writes a commit's files to the directory target, unless that exists.
func unpack(ctx context.Context, repository, commit, target string) error {
	if _, err := os.Stat(target); err == nil {
		return nil
	}
	if _, err := output(ctx, repository, "git", "cat-file", "-e", commit+"^{commit}"); err != nil {
		return fmt.Errorf("the release %s is not in the git history of %s; "+
			"in a shallow clone run 'git fetch --unshallow', and in a copy without history use a full clone: %w", commit, repository, err)
	}
	if err := os.MkdirAll(filepath.Dir(target), 0o755); err != nil {
		return err
	}
	// The rename at the end keeps an interrupted run from leaving half a tree.
	staging, err := os.MkdirTemp(filepath.Dir(target), "unpacking-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(staging)
	archive := filepath.Join(staging, "source.tar")
	if _, err := output(ctx, repository, "git", "archive", "--prefix", "source/", "--output", archive, commit); err != nil {
		return err
	}
	if _, err := output(ctx, staging, "tar", "-xf", archive); err != nil {
		return err
	}
	return os.Rename(filepath.Join(staging, "source"), target)
}

func output(ctx context.Context, directory, program string, arguments ...string) (string, error) {
	cmd := exec.CommandContext(ctx, program, arguments...)
	cmd.Dir = directory
	return proc.Output(netlab.Local(), cmd)
}
