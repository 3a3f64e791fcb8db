package datadir

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenFiles(t *testing.T) {
	addresses := []string{"192.0.2.1:7440", "[2001:db8::1]:7440"}
	open := func(path string) *Dir {
		d, err := Open(path, slog.New(slog.DiscardHandler))
		require.NoError(t, err)
		t.Cleanup(d.Close)
		return d
	}
	released := open(golden.EqualDirectory(t, "fixed", func(path string) { open(path).SavePeers(addresses) }))
	assert.Equal(t, addresses, released.Peers())

	generate := func(path string) {
		d := open(path)
		d.Identity()
		d.Secret()
	}
	released = open(golden.Directory(t, "random", generate))
	golden.Equal(t, "keys", fmt.Sprintf("identity %x\nsecret %x\n", released.Identity().Public(), released.Secret().Keys("test")))

	written := t.TempDir()
	generate(written)
	for _, name := range []string{"identity", "secret"} {
		data, err := os.ReadFile(filepath.Join(written, name))
		require.NoError(t, err)
		assert.Len(t, data, len(released.read(name)), name)
	}
}
