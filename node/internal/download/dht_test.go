package download_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyTheDHTFindsABlobThatNoRecordNames(t *testing.T) {
	for announced, copies := range map[bool]float64{true: 0, false: 1} {
		run(t, []int64{mib}, func(t *testing.T, s *scene) {
			peers := s.add(5, 0, metered)
			holder := peers[0]
			writer, err := holder.Blobs.Create("", s.layer.Digest, s.layer.Size, "public elsewhere.example/app", 1<<30)
			require.NoError(t, err)
			require.NoError(t, writer.Fill(s.layer.Reader(0)))
			require.NoError(t, writer.Commit())
			if announced {
				holder.Mesh.Announce(s.layer.Digest.String())
			}
			time.Sleep(2 * time.Second)
			s.pull(peers[1])
			assert.InDelta(t, copies, s.copies(), 0.01)
		})
	}
}
