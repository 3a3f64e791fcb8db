// Package golden compares what the code reads and writes with bytes that a release wrote.
// They lie in testdata/golden of the package under test. README.md says how they are made.
package golden

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	recordVariable = "GOLDEN_RECORD"
	missing        = "if this message or file is new, record it with " + recordVariable + "=1; see internal/golden/README.md"
	changed        = "%s is not what was released, so released peers may misread it"
)

func pathOf(name string) string { return filepath.Join("testdata", "golden", name) }

func recording() bool { return os.Getenv(recordVariable) != "" }

// wanted reports whether a path is to be recorded now. One that exists never is.
func wanted(path string) bool {
	_, err := os.Stat(path)
	return recording() && err != nil
}

// Read returns a golden file. It calls write only to record it, so write may give other bytes each time.
func Read(t testing.TB, name string, write func() []byte) []byte {
	t.Helper()
	path := pathOf(name)
	if wanted(path) {
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, write(), 0o644))
	}
	data, err := os.ReadFile(path)
	require.NoError(t, err, missing)
	return data
}

// Equal checks that got is the same as a golden file, and returns that file.
func Equal[Data string | []byte](t testing.TB, name string, got Data) Data {
	t.Helper()
	released := Data(Read(t, name, func() []byte { return []byte(got) }))
	assert.Equal(t, released, got, changed, name)
	return released
}

// Directory returns a temporary copy of a golden directory. It calls write only to record it.
func Directory(t testing.TB, name string, write func(dir string)) string {
	t.Helper()
	path := pathOf(name)
	if wanted(path) {
		written := t.TempDir()
		write(written)
		require.NoError(t, os.CopyFS(path, os.DirFS(written)))
	}
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(path)), missing)
	return dir
}

// EqualDirectory checks that write still gives every file of a golden directory the same bytes,
// and returns a temporary copy of that directory. It may write more files, which a release ignores.
func EqualDirectory(t testing.TB, name string, write func(dir string)) string {
	t.Helper()
	released := Directory(t, name, write)
	written := t.TempDir()
	write(written)
	got := files(t, written)
	for file, data := range files(t, released) {
		if assert.Contains(t, got, file) {
			assert.Equal(t, data, got[file], changed, file)
		}
	}
	return released
}

func files(t testing.TB, dir string) map[string][]byte {
	t.Helper()
	found := map[string][]byte{}
	root := os.DirFS(dir)
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			found[name], err = fs.ReadFile(root, name)
		}
		return err
	})
	require.NoError(t, err)
	return found
}
