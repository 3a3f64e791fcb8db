package store

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func filesIn(t *testing.T, dir string) []string {
	t.Helper()
	var files []string
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, path)
		}
		return err
	}))
	return files
}

func TestFilesAreUnlinkedWithoutTheLock(t *testing.T) {
	data, d := noise(1, 3*ChunkSize)
	for name, tc := range map[string]struct {
		remove func(*testing.T, *Store)
	}{
		"removed blob": {remove: func(t *testing.T, s *Store) {
			put(t, s, data)
			assert.True(t, s.Remove(d))
		}},
		"damaged blob": {remove: func(t *testing.T, s *Store) {
			put(t, s, data)
			require.NoError(t, os.Truncate(s.path(d), 1))
			s.Check(d)
		}},
		"discarded download": {remove: func(t *testing.T, s *Store) { begin(t, s, data, 2*ChunkSize).Discard() }},
		"idle partial": {remove: func(t *testing.T, s *Store) {
			begin(t, s, data, 2*ChunkSize).Suspend()
			s.DropPartials(time.Now().Add(time.Hour))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s, _ := open(t, t.TempDir())
			unlinked := 0
			s.removeAll = func(path string) error {
				unlinked++
				if assert.True(t, s.mu.TryLock(), "a slow unlink of %s would block every other call", path) {
					s.mu.Unlock()
				}
				return os.RemoveAll(path)
			}
			tc.remove(t, s)
			assert.Equal(t, 2, unlinked)
			assert.Zero(t, s.Used())
			assert.Empty(t, filesIn(t, s.dir))
		})
	}
}

func TestAReplacedBlobLeavesNothingBehind(t *testing.T) {
	s, _ := open(t, t.TempDir())
	data, _ := noise(1, 3*ChunkSize)
	put(t, s, data)
	put(t, s, data)
	assert.Equal(t, Footprint(int64(len(data))), s.Used())
	assert.Len(t, filesIn(t, s.dir), 2)
}

func TestAClosedStoreLeavesDetachedFilesToItsSuccessor(t *testing.T) {
	s, _ := open(t, t.TempDir())
	data, d := noise(1, 10)
	put(t, s, data)
	unlink := s.Detach(d)
	s.Close()
	successor, _ := open(t, s.dir)
	unlink()
	assertStored(t, successor, data)
}

func TestALateUnlinkSparesANewDownloadOfTheBlob(t *testing.T) {
	s, lost := open(t, t.TempDir())
	data, d := noise(1, 3*ChunkSize)
	size := int64(len(data))
	put(t, s, data)

	unlink := s.Detach(d)
	assert.False(t, s.Has(d, size))
	assert.Equal(t, Footprint(size), s.Used(), "the files still take space")
	put(t, s, data)
	unlink()
	unlink()

	got, err := read(s, d)
	require.NoError(t, err)
	assert.Equal(t, d, digest.FromBytes(got))
	assert.Empty(t, *lost)
	assert.Equal(t, Footprint(size), s.Used())
	assert.Len(t, filesIn(t, s.dir), 2)
}

func TestDetachLeavesABlobThatIsBeingRead(t *testing.T) {
	s, _ := open(t, t.TempDir())
	data, d := noise(1, 10)
	put(t, s, data)
	defer s.Hold(d)()
	s.Detach(d)()
	assert.True(t, s.Has(d, 10))
	assert.Len(t, filesIn(t, s.dir), 2)
}

func TestOpenDeletesFilesThatWereDetachedBeforeACrash(t *testing.T) {
	s, _ := open(t, t.TempDir())
	s.removeAll = func(string) error { return nil }
	data, d := noise(1, 3*ChunkSize)
	put(t, s, data)
	s.Detach(d)
	begin(t, s, data, 2*ChunkSize).Discard()
	put(t, s, data)
	require.Len(t, filesIn(t, s.dir), 6)

	s, _ = open(t, s.dir)
	assert.Equal(t, []string{s.path(d), s.path(d) + sumsSuffix}, filesIn(t, s.dir))
	assert.Equal(t, Footprint(int64(len(data))), s.Used())
}

func TestRemoveFreesSpaceWhenFilesCannotBeRenamed(t *testing.T) {
	s, _ := open(t, t.TempDir())
	data, d := noise(1, 10)
	put(t, s, data)
	s.renamed = 0
	require.NoError(t, os.Mkdir(s.path(d)+".removed-1"+sumsSuffix, 0o700))
	assert.True(t, s.Remove(d))
	assert.Empty(t, filesIn(t, s.dir))
	assert.Zero(t, s.Used())
}
