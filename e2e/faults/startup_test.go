//go:build e2e

package faults

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
)

func TestABadStartStopsWithItsCause(t *testing.T) {
	s := prepare(t, netlab.Local(), mesh.Config{Hosts: mesh.Loopback(2)})
	running, spare := s.Peers[0], s.Peers[1]
	require.NoError(t, running.Start(t.Context()))
	file := func(name, content string) string {
		path := filepath.Join(t.TempDir(), name)
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		return path
	}
	plainFile, future := file("plain", "text"), filepath.Dir(file("format", "kuik-mesh data folder, format 999\n"))

	// Each case adds to flags that would start a peer. The message must have all its words.
	for _, c := range []struct {
		name        string
		flags, env  []string
		wordsWanted []string
	}{
		{"unknown flag", []string{"--replica", "3"}, nil, []string{"--replica"}},
		{"no replicas", []string{"--replicas", "0"}, nil, []string{"--replicas"}},
		{"size", []string{"--max-size", "plenty"}, nil, []string{"--max-size", "plenty", "%"}},
		{"share over 100%", []string{"--max-size", "150%"}, nil, []string{"--max-size", "150%"}},
		{"duration", []string{"--expiry", "soon"}, nil, []string{"--expiry", "soon"}},
		{"negative duration", []string{"--repair-delay=-1s"}, nil, []string{"--repair-delay"}},
		{"bad variable", nil, []string{"KUIK_TAG_TTL=never"}, []string{"KUIK_TAG_TTL", "never"}},
		{"platform", []string{"--platform", "arm64"}, nil, []string{"arm64", "linux/"}},
		{"registry given as a URL", []string{"--insecure-registry", "http://127.0.0.1:1/v2"}, nil, []string{"http://127.0.0.1:1/v2"}},
		{"CA that is no certificate", []string{"--registry-ca", plainFile}, nil, []string{plainFile, "PEM"}},
		{"absent secret", []string{"--secret-file", plainFile + "-absent"}, nil, []string{plainFile + "-absent", "openssl rand"}},
		{"short secret", []string{"--secret-file", plainFile}, nil, []string{plainFile, "32"}},
		{"joining without a secret", []string{"--secret-file="}, nil, []string{"--join", "--secret-file"}},
		{"address without a port", []string{"--listen", "localhost"}, nil, []string{"--listen"}},
		{"endpoint in use", []string{"--listen", running.Endpoint}, nil, []string{running.Endpoint, "in use", "--listen"}},
		{"status port in use", []string{"--status-listen", running.StatusAddress}, nil,
			[]string{running.StatusAddress, "in use", "--status-listen"}},
		{"mesh port in use", []string{"--mesh-listen", running.MeshAddress}, nil, []string{"in use", "--mesh-listen"}},
		{"directory that is a file", []string{"--data-dir", plainFile}, nil, []string{plainFile, "--data-dir"}},
		{"directory that cannot be made", []string{"--data-dir", plainFile + "/below"}, nil, []string{plainFile, "--data-dir"}},
		{"directory of another peer", []string{"--data-dir", running.DataDir}, nil, []string{running.DataDir, "another", "--data-dir"}},
		{"directory of a later version", []string{"--data-dir", future}, nil, []string{future, "format"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
			defer cancel()
			cmd := exec.CommandContext(ctx, peerBinary, slices.Concat([]string{"serve"}, spare.Flags, c.flags)...)
			cmd.Env = c.env
			output, _ := cmd.CombinedOutput() // the exit code tells more
			t.Logf("%s", output)
			require.Positive(t, cmd.ProcessState.ExitCode(), "it started, or exited as if all were well")
			assert.NotContains(t, string(output), "goroutine ")
			for _, word := range c.wordsWanted {
				assert.Contains(t, string(output), word)
			}
		})
	}

	// None of that has harmed the running peer, and the flags alone do start one.
	require.NoError(t, s.Start(t.Context()))
	assert.NoError(t, s.pull(t.Context(), running, s.up.PushNew(repository, "v1", mib)))
}
