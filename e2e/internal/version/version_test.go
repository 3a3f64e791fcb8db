//go:build e2e

package version

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCompatNeedsTheReleaseInHistory(t *testing.T) {
	full, shallow, target := t.TempDir(), t.TempDir(), filepath.Join(t.TempDir(), "release")
	git := func(arguments ...string) string {
		identity := []string{"-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"}
		text, err := output(t.Context(), full, "git", append(identity, arguments...)...)
		require.NoError(t, err)
		return strings.TrimSpace(text)
	}
	git("init")
	for _, content := range []string{"released", "newer"} {
		require.NoError(t, os.WriteFile(filepath.Join(full, "file"), []byte(content), 0o600))
		git("add", "file")
		git("commit", "-m", content)
	}
	commit := git("rev-parse", "HEAD~")
	git("clone", "--depth", "1", "file://"+full, shallow)

	assert.ErrorContains(t, unpack(t.Context(), shallow, commit, target), "git fetch --unshallow")
	require.NoError(t, unpack(t.Context(), full, commit, target))
	content, err := os.ReadFile(filepath.Join(target, "file"))
	require.NoError(t, err)
	assert.Equal(t, "released", string(content))
}
