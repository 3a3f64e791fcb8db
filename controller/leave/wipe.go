package leave

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

// Every data directory of a peer has these two files. A running peer locks the directory itself.
const (
	formatFile   = "format"
	identityFile = "identity"
)

// Wipe empties a peer's data directory, as soon as no peer uses it. It refuses any other directory.
func Wipe(ctx context.Context, dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil || len(entries) == 0 {
		return err
	}
	for _, name := range []string{formatFile, identityFile} {
		if !slices.ContainsFunc(entries, func(e os.DirEntry) bool { return e.Name() == name }) {
			return fmt.Errorf("%s has no file named %q, so it is not a peer's data directory and nothing was removed; check the path",
				dir, name)
		}
	}
	lock, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	for syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil {
		if !loop.Sleep(ctx, 200*time.Millisecond) {
			return fmt.Errorf("a peer still uses %s, so nothing was removed; uninstall first", dir)
		}
	}
	entries, err = os.ReadDir(dir) // the peer may have written more before it stopped
	if err != nil {
		return err
	}
	// The two files that identify the directory are removed last, so that an interrupted run can be repeated.
	for _, entry := range entries {
		if name := entry.Name(); name != formatFile && name != identityFile && name != "lost+found" {
			if err := os.RemoveAll(filepath.Join(dir, name)); err != nil {
				return err
			}
		}
	}
	return errors.Join(os.Remove(filepath.Join(dir, formatFile)), os.Remove(filepath.Join(dir, identityFile)))
}
