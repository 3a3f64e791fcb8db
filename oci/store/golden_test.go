package store

import (
	"bytes"
	"io"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenBlobs(t *testing.T) {
	const scope, label, limit = "docker.io", "public docker.io/library/nginx", 1 << 30
	// The release's chunk size is spelled out, since the checksums do not state it.
	const releasedChunk = 128 << 10
	large := bytes.Repeat([]byte("whole\n"), releasedChunk/5)
	unfinished := bytes.Repeat([]byte("unfinished\n"), releasedChunk/5)
	complete := map[digest.Digest][]byte{digest.FromBytes(large): large, digest.SHA512.FromString("small"): []byte("small"),
		digest.FromString(""): {}}
	openAt := func(dir string) *Store {
		s, err := Open(dir, func(d digest.Digest) { t.Errorf("%s was taken for damaged", d) })
		require.NoError(t, err)
		return s
	}
	write := func(dir string) {
		s := openAt(dir)
		defer s.Close()
		for d, data := range complete {
			w, err := s.Create(scope, d, int64(len(data)), label, limit)
			require.NoError(t, err)
			require.NoError(t, w.Fill(bytes.NewReader(data)))
			require.NoError(t, w.Commit())
		}
		w, err := s.Create(scope, digest.FromBytes(unfinished), int64(len(unfinished)), label, limit)
		require.NoError(t, err)
		require.ErrorIs(t, w.Fill(bytes.NewReader(unfinished[:releasedChunk])), io.ErrUnexpectedEOF)
		w.Suspend()
	}

	s := openAt(golden.EqualDirectory(t, "data", write))
	defer s.Close()
	w, err := s.Create(scope, digest.FromBytes(unfinished), int64(len(unfinished)), label, limit)
	require.NoError(t, err)
	require.EqualValues(t, releasedChunk, w.Offset())
	require.NoError(t, w.Fill(bytes.NewReader(unfinished[releasedChunk:])))
	require.NoError(t, w.Commit())
	complete[digest.FromBytes(unfinished)] = unfinished

	for d, want := range complete {
		r, err := s.Open(d)
		require.NoError(t, err)
		got, err := readFrom(r, 0)
		require.NoError(t, err)
		assert.Equal(t, string(want), string(got))
		assert.Equal(t, label, r.Label(), "the checksums were rebuilt instead of read")
		r.Close()
	}
}
