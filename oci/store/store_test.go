package store

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const noLimit = math.MaxInt64

func noise(seed byte, size int) ([]byte, digest.Digest) {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data, digest.FromBytes(data)
}

func open(tb testing.TB, dir string) (*Store, *[]digest.Digest) {
	tb.Helper()
	lost := new([]digest.Digest)
	s, err := Open(dir, func(d digest.Digest) { *lost = append(*lost, d) })
	require.NoError(tb, err)
	return s, lost
}

func begin(tb testing.TB, s *Store, data []byte, upTo int) *Writer {
	tb.Helper()
	w, err := s.Create("registry", digest.FromBytes(data), int64(len(data)), "label", noLimit)
	require.NoError(tb, err)
	if err := w.Fill(bytes.NewReader(data[w.Offset():upTo])); upTo < len(data) {
		require.ErrorIs(tb, err, io.ErrUnexpectedEOF)
	} else {
		require.NoError(tb, err)
	}
	return w
}

func put(tb testing.TB, s *Store, data []byte) {
	tb.Helper()
	require.NoError(tb, begin(tb, s, data, len(data)).Commit())
}

func readFrom(r Reader, offset int64) ([]byte, error) {
	defer r.Close()
	all := []byte{}
	for {
		data, err := r.Next(context.Background(), offset+int64(len(all)))
		if errors.Is(err, io.EOF) {
			return all, nil
		} else if err != nil {
			return all, err
		}
		all = append(all, data...)
	}
}

func read(s *Store, d digest.Digest) ([]byte, error) {
	r, err := s.Open(d)
	if err != nil {
		return nil, err
	}
	return readFrom(r, 0)
}

func flip(t *testing.T, path string, at int) {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	data[at] ^= 1
	require.NoError(t, os.WriteFile(path, data, 0o600))
}

func TestBlobsOfEverySizeSurviveAReopening(t *testing.T) {
	dir := t.TempDir()
	s, _ := open(t, dir)
	sizes := []int{0, 1, ChunkSize - 1, ChunkSize, ChunkSize + 1, 5*ChunkSize + 7}
	for _, size := range sizes {
		data, _ := noise(1, size)
		put(t, s, data)
	}
	reopened, _ := open(t, dir)
	assert.Equal(t, s.Used(), reopened.Used())
	for _, size := range sizes {
		data, d := noise(1, size)
		r, err := reopened.Open(d)
		require.NoError(t, err)
		assert.Equal(t, "label", r.Label())
		assert.False(t, reopened.Remove(d), "removed while being read")
		got, err := readFrom(r, int64(size/3))
		require.NoError(t, err)
		assert.True(t, bytes.Equal(data[size/3:], got), size)
		assert.True(t, reopened.Remove(d))
	}
	assert.Zero(t, reopened.Used())
}

func TestWrongBytesAreNeverVisibleOrComplete(t *testing.T) {
	s, _ := open(t, t.TempDir())
	data, d := noise(1, 2*ChunkSize)
	wrong, _ := noise(2, len(data))
	w, err := s.Create("registry", d, int64(len(data)), "", noLimit)
	require.NoError(t, err)
	require.NoError(t, w.Fill(bytes.NewReader(wrong)))
	assert.EqualValues(t, len(data)-1, w.Available())
	follower, err := w.Follow()
	require.NoError(t, err)
	require.ErrorIs(t, w.Commit(), ErrMismatch)
	_, err = readFrom(follower, 0)
	require.ErrorIs(t, err, ErrMismatch)
	_, err = s.Open(d)
	require.ErrorIs(t, err, errNotFound)
	assert.Zero(t, s.Used())
}

func TestAFollowerGetsBytesAsTheyArrive(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		s, _ := open(t, dir)
		data, _ := noise(1, 3*ChunkSize+5)
		w := begin(t, s, data, 0)
		follower, err := w.Follow()
		require.NoError(t, err)
		first := make(chan int)
		go func() {
			piece, _ := follower.Next(t.Context(), 0)
			first <- len(piece)
		}()
		synctest.Wait()
		start := time.Now()
		require.Error(t, w.Fill(bytes.NewReader(data[:10])))
		assert.Equal(t, 10, <-first)
		assert.LessOrEqual(t, time.Since(start), wakeDelay)

		go func() {
			assert.NoError(t, w.Fill(iotest.HalfReader(bytes.NewReader(data[10:]))))
			assert.NoError(t, w.Commit())
		}()
		got, err := readFrom(follower, 0)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(data, got))
		synctest.Wait()
	})
}

// A kill is a folder copied at some moment, with the tails of its unsynced files lost or garbled.
func TestAKillAtAnyMomentResumesWithGoodBytes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	data, d := noise(1, 12*ChunkSize+99)
	for range 25 {
		dir, after := t.TempDir(), t.TempDir()
		s, _ := open(t, dir)
		w := begin(t, s, data, random.IntN(len(data)+1))
		require.NoError(t, os.CopyFS(after, os.DirFS(dir)))
		w.Discard()
		path := filepath.Join(after, "partial", w.sparse.name) + []string{"", sumsSuffix}[random.IntN(2)]
		info, err := os.Stat(path)
		require.NoError(t, err)
		if at := random.IntN(int(info.Size()) + 1); random.IntN(2) == 0 && at < int(info.Size()) {
			flip(t, path, at)
		} else {
			require.NoError(t, os.Truncate(path, int64(at)))
		}

		s, _ = open(t, after)
		require.False(t, s.Has(d, int64(len(data))))
		w = begin(t, s, data, len(data))
		require.NoError(t, w.Commit())
		got, err := read(s, d)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
		assert.Equal(t, Footprint(int64(len(data))), s.Used())
	}
}

func TestASuspendedBlobResumesOnlyWithinItsScope(t *testing.T) {
	dir := t.TempDir()
	s, _ := open(t, dir)
	data, d := noise(1, 4*ChunkSize)
	w := begin(t, s, data, 2*ChunkSize+5)
	_, err := s.Create("registry", d, int64(len(data)), "", noLimit)
	require.ErrorIs(t, err, ErrBusy)
	w.Suspend()
	s, _ = open(t, dir)
	for scope, want := range map[string]int64{"registry": 2 * ChunkSize, "another": 0} {
		w, err := s.Create(scope, d, int64(len(data)), "", noLimit)
		require.NoError(t, err)
		assert.Equal(t, want, w.Offset())
		w.Suspend()
	}
	s.DropPartials(time.Now().Add(time.Second))
	assert.Zero(t, s.Used())
}

func TestADamagedChunkIsWithheldAndTheBlobRemoved(t *testing.T) {
	s, lost := open(t, t.TempDir())
	data, d := noise(1, 3*ChunkSize)
	put(t, s, data)
	flip(t, s.path(d), ChunkSize+9)
	got, err := read(s, d)
	require.ErrorIs(t, err, ErrDamaged)
	assert.True(t, bytes.Equal(data[:ChunkSize], got))
	assert.Equal(t, []digest.Digest{d}, *lost)
	assert.NoFileExists(t, s.path(d))
}

func TestDamagedChecksumsAreRebuiltFromTheDigest(t *testing.T) {
	s, lost := open(t, t.TempDir())
	data, d := noise(1, 2*ChunkSize)
	put(t, s, data)
	info, err := os.Stat(s.path(d) + sumsSuffix)
	require.NoError(t, err)
	for _, at := range []int{int(info.Size()) - 1, int(info.Size()) - 6, 20, 9, 0} {
		flip(t, s.path(d)+sumsSuffix, at)
		got, err := read(s, d)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(data, got))
	}
	assert.Empty(t, *lost)

	require.NoError(t, os.Remove(s.path(d)+sumsSuffix))
	flip(t, s.path(d), 0)
	_, err = s.Open(d)
	require.ErrorIs(t, err, ErrDamaged)
}

func TestScrubAndAuditFindWhatNobodyReads(t *testing.T) {
	s, lost := open(t, t.TempDir())
	var digests []digest.Digest
	for seed := range byte(3) {
		data, d := noise(seed, 1000)
		put(t, s, data)
		digests = append(digests, d)
	}
	require.NoError(t, os.Remove(s.path(digests[0])))
	flip(t, s.path(digests[1]), 5)
	s.Audit()
	assert.Equal(t, digests[:1], *lost)
	unpaced := func(context.Context, int) error { return nil }
	require.ErrorIs(t, s.Scrub(t.Context(), digests[1], unpaced), ErrDamaged)
	require.NoError(t, s.Scrub(t.Context(), digests[2], unpaced))
	assert.Equal(t, digests[:2], *lost)
	assert.False(t, s.Reading(digests[2]))
}

func TestSpaceIsReservedBeforeItIsWritten(t *testing.T) {
	s, _ := open(t, t.TempDir())
	data, _ := noise(1, 1<<20)
	w := begin(t, s, data, 1)
	_, other := noise(2, 1<<20)
	_, err := s.Create("registry", other, 1<<20, "", 3<<19)
	require.ErrorIs(t, err, ErrNoRoom)
	_, err = s.Create("registry", "sha256:../../escape", 1, "", noLimit)
	require.Error(t, err)
	w.Discard()
	assert.Zero(t, s.Used())
}

func TestDeletedDirectoriesAreRecreated(t *testing.T) {
	dir := t.TempDir()
	s, _ := open(t, dir)
	require.NoError(t, errors.Join(os.RemoveAll(filepath.Join(dir, "blobs")), os.RemoveAll(filepath.Join(dir, "partial"))))
	data, d := noise(1, 10)
	put(t, s, data)
	assert.FileExists(t, s.path(d))
}

func FuzzSums(f *testing.F) {
	_, d := noise(1, 1)
	f.Add(sums{size: ChunkSize + 1, label: "public docker.io/library/nginx", chunks: []uint32{1, 2}, complete: true}.encode(d))
	f.Add(sums{size: 1 << 30, chunks: []uint32{7}}.encode(d))
	f.Add([]byte(sumsMagic))
	f.Fuzz(func(t *testing.T, data []byte) {
		s, err := decodeSums(d, data)
		if err != nil {
			return
		}
		require.LessOrEqual(t, int64(len(s.chunks)), chunkCount(s.size))
		require.True(t, bytes.HasPrefix(data, s.encode(d)))
		require.True(t, !s.complete || int64(len(s.chunks)) == chunkCount(s.size))
	})
}

func BenchmarkWrite(b *testing.B) {
	s, _ := open(b, b.TempDir())
	data, d := noise(1, 32<<20)
	b.SetBytes(int64(len(data)))
	for b.Loop() {
		w, err := s.Create("registry", d, int64(len(data)), "", noLimit)
		require.NoError(b, err)
		require.NoError(b, errors.Join(w.Fill(bytes.NewReader(data)), w.Commit()))
	}
}

func BenchmarkCheckedRead(b *testing.B) {
	s, _ := open(b, b.TempDir())
	data, d := noise(1, 32<<20)
	put(b, s, data)
	b.SetBytes(int64(len(data)))
	for b.Loop() {
		r, err := s.Open(d)
		for offset := int64(0); err == nil; offset += ChunkSize {
			_, err = r.Next(b.Context(), offset)
		}
		require.ErrorIs(b, err, io.EOF)
		r.Close()
	}
}
