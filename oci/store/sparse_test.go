package store

import (
	"bytes"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func chunkOf(data []byte, index int64) []byte {
	return data[index*ChunkSize:][:chunkLength(index, int64(len(data)))]
}

func beginSparse(t *testing.T, s *Store, data []byte, indexes ...int64) *Sparse {
	t.Helper()
	p, err := s.CreateSparse("registry", digest.FromBytes(data), int64(len(data)), "label", noLimit)
	require.NoError(t, err)
	t.Cleanup(p.Close)
	for _, index := range indexes {
		require.NoError(t, p.WriteChunk(index, chunkOf(data, index)))
	}
	return p
}

func assertStored(t *testing.T, s *Store, data []byte) {
	t.Helper()
	got, err := read(s, digest.FromBytes(data))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got))
}

func TestChunksInAnyOrderMakeTheSameFilesAsAWriter(t *testing.T) {
	data, d := noise(1, writeBackBytes+ChunkSize+7)
	inOrder, _ := open(t, t.TempDir())
	put(t, inOrder, data)

	s, _ := open(t, t.TempDir())
	p := beginSparse(t, s, data)
	require.NoError(t, p.WriteChunk(1, chunkOf(data, 0)))
	for _, index := range rand.Perm(int(chunkCount(int64(len(data))))) {
		require.NoError(t, p.WriteChunk(int64(index), chunkOf(data, int64(index))))
	}
	require.NoError(t, p.Commit(d))
	for _, suffix := range []string{"", sumsSuffix} {
		want, err := os.ReadFile(inOrder.path(d) + suffix)
		require.NoError(t, err)
		got, err := os.ReadFile(s.path(d) + suffix)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(want, got))
	}
	assert.Equal(t, inOrder.Used(), s.Used())
	assert.False(t, s.Remove(d), "removed before Close")
	p.Close()
	assert.True(t, s.Remove(d))
}

func TestAKillResumesFromChunksInAnyOrder(t *testing.T) {
	data, d := noise(1, 8*ChunkSize)
	s, _ := open(t, t.TempDir())
	killed := beginSparse(t, s, data, 7, 5, 0, 3)
	after := t.TempDir()
	require.NoError(t, os.CopyFS(after, os.DirFS(s.dir)))

	s, _ = open(t, after)
	flip(t, s.partialPath(killed.name), 3*ChunkSize)
	p := beginSparse(t, s, data)
	require.Equal(t, []int64{0, 3, 5}, p.Chunks())
	got, err := p.ReadChunk(5, nil)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(chunkOf(data, 5), got))
	for _, index := range []int64{-1, 1, 3, 7, 8} {
		_, err = p.ReadChunk(index, nil)
		require.ErrorIs(t, err, ErrDamaged)
	}
	p.Close()

	require.NoError(t, beginSparse(t, s, data, 1, 2, 3, 4, 6, 7).Commit(d))
	assertStored(t, s, data)
	assert.Equal(t, Footprint(int64(len(data))), s.Used())
}

func TestAWriterResumesUpToTheFirstHole(t *testing.T) {
	data, d := noise(1, 8*ChunkSize)
	s, _ := open(t, t.TempDir())
	beginSparse(t, s, data, 5, 1, 0).Close()
	assert.Equal(t, Footprint(3*ChunkSize), s.Used())

	w, err := s.Create("registry", d, int64(len(data)), "a longer label", noLimit)
	require.NoError(t, err)
	require.EqualValues(t, 2*ChunkSize, w.Offset())
	require.NoError(t, w.Fill(bytes.NewReader(data[w.Offset():])))
	require.NoError(t, w.Commit())
	assertStored(t, s, data)
}

func TestAnEndedSparseIsReadableAndNotWritable(t *testing.T) {
	data, d := noise(1, 2*ChunkSize)
	for name, tc := range map[string]struct {
		chunks []int64
		end    func(*testing.T, *Sparse)
		used   int64
	}{
		"committed":     {[]int64{0, 1}, func(t *testing.T, p *Sparse) { require.NoError(t, p.Commit(d)) }, Footprint(2 * ChunkSize)},
		"suspended":     {[]int64{0}, func(_ *testing.T, p *Sparse) { p.Suspend() }, Footprint(ChunkSize)},
		"discarded":     {[]int64{0}, func(_ *testing.T, p *Sparse) { p.Discard() }, 0},
		"chunk missing": {[]int64{0}, func(t *testing.T, p *Sparse) { require.ErrorIs(t, p.Commit(d), ErrMismatch) }, 0},
		"wrong digest": {[]int64{0, 1}, func(t *testing.T, p *Sparse) {
			require.ErrorIs(t, p.Commit(digest.FromString("other")), ErrMismatch)
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			s, _ := open(t, t.TempDir())
			p := beginSparse(t, s, data, tc.chunks...)
			require.Error(t, p.WriteChunk(0, data[:5]))
			tc.end(t, p)
			p.Discard()
			require.ErrorIs(t, p.WriteChunk(0, chunkOf(data, 1)), ErrAborted)
			got, err := p.ReadChunk(0, nil)
			require.NoError(t, err)
			assert.True(t, bytes.Equal(chunkOf(data, 0), got))
			assert.Equal(t, tc.used, s.Used())
		})
	}
}
