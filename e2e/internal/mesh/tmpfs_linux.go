package mesh

import (
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// OwnDisk moves the data directory of a peer that has not started yet to a new tmpfs of size bytes.
func OwnDisk(t *testing.T, p *Peer, size int64) Disk {
	t.Helper()
	root := p.DataDir
	require.NoError(t, os.MkdirAll(root, 0o700))
	require.NoError(t, syscall.Mount("tmpfs", root, "tmpfs", 0, fmt.Sprintf("size=%d", size)), "mounting needs root")
	t.Cleanup(func() { require.NoError(t, syscall.Unmount(root, syscall.MNT_DETACH)) })
	return moveDataDir(p, root)
}
