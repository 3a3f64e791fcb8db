package mesh

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/proc"
)

// Main is the body of a TestMain. It builds the peer, stores its path in binary and runs the tests.
func Main(m *testing.M, binary *string) int {
	dir, err := os.MkdirTemp("", "kuik-build-")
	if err == nil {
		defer os.RemoveAll(dir)
		*binary, err = Build(context.Background(), dir)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "building kuik-peer:", err)
		return 1
	}
	return m.Run()
}

// Dir makes a directory with a short path. If the test fails, the ends of the logs
// in it are shown and the logs are kept.
func Dir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "kuik-")
	require.NoError(t, err)
	t.Cleanup(func() {
		if !t.Failed() {
			require.NoError(t, os.RemoveAll(dir))
			return
		}
		entries, err := filepath.Glob(filepath.Join(dir, "*"))
		require.NoError(t, err)
		for _, entry := range entries {
			if filepath.Ext(entry) == ".log" {
				t.Logf("%s ends with:\n%s", entry, proc.Tail(entry, 8))
			} else {
				require.NoError(t, os.RemoveAll(entry))
			}
		}
	})
	return dir
}

// Prepare is New for a test. It also fails the test if a peer has panicked.
func Prepare(t testing.TB, config Config) *Mesh {
	t.Helper()
	config.Dir = Dir(t)
	m, err := New(config)
	require.NoError(t, err)
	t.Cleanup(func() {
		m.Close()
		for _, peer := range m.Peers {
			if crash := peer.crash(); crash != "" {
				t.Errorf("%s panicked:\n%s", peer.Name, crash)
			}
		}
	})
	return m
}

// Run prepares and starts a mesh for a test.
func Run(t testing.TB, config Config) *Mesh {
	t.Helper()
	m := Prepare(t, config)
	require.NoError(t, m.Start(t.Context()))
	return m
}

// Hosts makes a network of n unshaped hosts for a test.
func Hosts(t *testing.T, n int) (*netlab.Network, []*netlab.Host) {
	t.Helper()
	network, err := netlab.New()
	require.NoError(t, err)
	t.Cleanup(network.Close)
	hosts, err := network.AddMany(n, 0)
	require.NoError(t, err)
	return network, hosts
}
