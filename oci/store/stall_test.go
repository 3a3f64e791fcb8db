package store

import (
	"bytes"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/disk/disktest"
)

func onTestDisk(t *testing.T, test func(*testing.T, *Store, *disktest.Disk)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		volume := disktest.New(t)
		s, err := OpenOn(volume.Monitor, dir, func(digest.Digest) {})
		require.NoError(t, err)
		test(t, s, volume)
		volume.Recover()
		synctest.Wait()
	})
}

func TestAFrozenDiskHoldsUpOnlyItsWriters(t *testing.T) {
	kept, keptDigest := noise(1, 2*ChunkSize)
	other, otherDigest := noise(2, 2*ChunkSize)
	for name, prepare := range map[string]func(*testing.T, *Store) (write func()){
		"create": func(t *testing.T, s *Store) func() { return func() { beginSparse(t, s, other) } },
		"write": func(t *testing.T, s *Store) func() {
			p := beginSparse(t, s, other)
			return func() { assert.NoError(t, p.WriteChunk(0, chunkOf(other, 0))) }
		},
		"commit": func(t *testing.T, s *Store) func() {
			p := beginSparse(t, s, other, 0, 1)
			return func() { assert.NoError(t, p.Commit(otherDigest)) }
		},
		"discard": func(t *testing.T, s *Store) func() { return beginSparse(t, s, other, 0).Discard },
		"remove": func(t *testing.T, s *Store) func() {
			put(t, s, other)
			return func() { s.Remove(otherDigest) }
		},
		"drop partials": func(t *testing.T, s *Store) func() {
			beginSparse(t, s, other, 0).Close()
			return func() { s.DropPartials(time.Now().Add(time.Hour)) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			onTestDisk(t, func(t *testing.T, s *Store, volume *disktest.Disk) {
				put(t, s, kept)
				write := prepare(t, s)
				volume.Freeze()
				go write()
				time.Sleep(900 * time.Millisecond)
				assert.False(t, s.Stalled())
				time.Sleep(200 * time.Millisecond)
				assert.True(t, s.Stalled())

				start := time.Now()
				assertStored(t, s, kept)
				s.Check(keptDigest)
				assert.Positive(t, s.Used())
				unlink := s.Detach(keptDigest)
				assert.False(t, s.Has(keptDigest, int64(len(kept))))
				assert.Zero(t, time.Since(start))

				volume.Recover()
				unlink()
				synctest.Wait()
				assert.False(t, s.Stalled())
			})
		})
	}
}

func TestReadsOfAHungDiskFailAndRemoveNothing(t *testing.T) {
	onTestDisk(t, func(t *testing.T, s *Store, volume *disktest.Disk) {
		data, d := noise(1, 2*ChunkSize)
		put(t, s, data)
		r, err := s.Open(d)
		require.NoError(t, err)

		volume.Hang()
		start := time.Now()
		_, nextErr := r.Next(t.Context(), ChunkSize)
		assert.Equal(t, time.Second, time.Since(start))
		_, openErr := s.Open(d)
		s.Check(d)
		assert.Less(t, time.Since(start), 1200*time.Millisecond)
		for _, err := range []error{nextErr, openErr} {
			require.ErrorIs(t, err, ErrDisk)
			require.NotErrorIs(t, err, ErrDamaged)
		}

		volume.Recover()
		first, err := r.Next(t.Context(), 0)
		require.NoError(t, err)
		synctest.Wait()
		assert.True(t, bytes.Equal(chunkOf(data, 0), first), "the abandoned read wrote to the reader's buffer")
		r.Close()
		assertStored(t, s, data)
		assert.False(t, s.Reading(d))
	})
}

func TestDamageOnAFrozenDiskDoesNotHoldUpTheReader(t *testing.T) {
	onTestDisk(t, func(t *testing.T, s *Store, volume *disktest.Disk) {
		withoutSums, withoutSumsDigest := noise(1, ChunkSize)
		damaged, damagedDigest := noise(2, ChunkSize)
		put(t, s, withoutSums)
		put(t, s, damaged)
		require.NoError(t, os.Remove(s.path(withoutSumsDigest)+sumsSuffix))
		flip(t, s.path(damagedDigest), 0)

		volume.Freeze()
		start := time.Now()
		assertStored(t, s, withoutSums)
		_, err := read(s, damagedDigest)
		require.ErrorIs(t, err, ErrDamaged)
		assert.Less(t, time.Since(start), 1200*time.Millisecond)

		volume.Recover()
		synctest.Wait()
		assert.NoFileExists(t, s.path(damagedDigest))
	})
}
