package store

import (
	"bytes"
	"os"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func readUpTo(t *testing.T, r Reader, offset, end int64) {
	t.Helper()
	for offset < end {
		data, err := r.Next(t.Context(), offset)
		require.NoError(t, err)
		offset += int64(len(data))
	}
}

func TestAFollowerReplaysWhatNeverReachedTheDisk(t *testing.T) {
	s, _ := open(t, t.TempDir())
	data, _ := noise(1, 4*ChunkSize)
	const first, second = 2*ChunkSize + 100, 2*ChunkSize + 300
	w := begin(t, s, data, first)
	r, err := w.Follow()
	require.NoError(t, err)
	defer r.Close()
	readUpTo(t, r, 0, first)
	require.Error(t, w.Fill(iotest.HalfReader(bytes.NewReader(data[first:second]))))
	readUpTo(t, r, first, second)
	w.Discard()
	var again bytes.Buffer
	require.NoError(t, Replay(r, &again, second))
	require.True(t, bytes.Equal(data[:second], again.Bytes()))
}

func TestADamagedBlobReplaysOnlyWhatIsIntact(t *testing.T) {
	s, _ := open(t, t.TempDir())
	data, d := noise(1, 4*ChunkSize)
	put(t, s, data)
	r, err := s.Open(d)
	require.NoError(t, err)
	defer r.Close()
	require.NoError(t, os.Truncate(s.path(d), 2*ChunkSize))
	_, err = r.Next(t.Context(), 2*ChunkSize)
	require.ErrorIs(t, err, ErrDamaged)
	var again bytes.Buffer
	require.NoError(t, Replay(r, &again, 2*ChunkSize))
	require.True(t, bytes.Equal(data[:2*ChunkSize], again.Bytes()))
	require.Error(t, Replay(r, &again, 3*ChunkSize))
}
