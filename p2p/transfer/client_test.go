package transfer

import (
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

func TestAnIncompatiblePeerIsNotRead(t *testing.T) {
	m, member := goldenMesh(t)
	content := goldenCopy{asked: make(chan Request, 1)}
	defer Serve(m, content, slog.New(slog.DiscardHandler)).Close()
	member.State = mesh.Incompatible
	_, _, err := NewClient(m).Open(t.Context(), member, Request{})
	require.ErrorIs(t, err, mesh.ErrIncompatible)
	require.Empty(t, content.asked)
}
