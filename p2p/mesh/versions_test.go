package mesh

import (
	"bytes"
	"context"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

const (
	first Capabilities = 1
	both               = first | 1<<63
)

func startSpeaking(t *testing.T, name string, versions Versions, seeds ...string) *Mesh {
	t.Helper()
	m := create(t, configure(t, name, "x", via(seeds...)))
	m.gossip.Update(func(self *membership.Meta) { self.SetVersions(versions) })
	require.NoError(t, m.Start())
	return m
}

func TestPeersWorkTogetherIfTheirVersionsOverlap(t *testing.T) {
	t.Parallel()
	a := start(t, "a", "x", via())
	bridge := startSpeaking(t, "bridge", Versions{Min: 1, Max: 3}, a.Address())
	future := startSpeaking(t, "future", Versions{Min: 3, Max: 4}, bridge.Address())
	for _, m := range []*Mesh{a, future} {
		awaitState(t, m, "bridge", Alive)
		assert.Equal(t, "1 to 3", m.View().Member("bridge").Versions.String())
		_, err := Call(t.Context(), m, "bridge", echo(), "hello")
		require.NoError(t, err)
	}
	awaitState(t, a, "future", Incompatible)
	awaitState(t, future, "a", Incompatible)
}

func TestAnIncompatiblePeerIsNeitherDeadNorDialled(t *testing.T) {
	t.Parallel()
	future := startSpeaking(t, "future", Versions{Min: 2, Max: 2})
	var warnings bytes.Buffer // read once the peer has closed
	cfg := configure(t, "a", "x", via(future.Address()))
	cfg.Log = slog.New(slog.NewTextHandler(&warnings, &slog.HandlerOptions{Level: slog.LevelWarn}))
	cfg.Capabilities = first
	a := create(t, cfg)
	require.NoError(t, a.Start())
	<-a.Introduced()
	awaitState(t, a, "future", Incompatible)
	since := a.View().Member("future").Since

	future.SetOffer(Offer{Room: 7})
	await(t, func() bool { return a.View().Member("future").Room == 7 })
	_, err := Call(t.Context(), a, "future", echo(), "hello")
	require.ErrorIs(t, err, ErrIncompatible)
	a.Suspect("future")
	a.members.ForgetDead(time.Now().Add(2 * cfg.RememberDead))

	view := a.View()
	assert.Equal(t, Incompatible, view.Member("future").State)
	assert.Equal(t, since, view.Member("future").Since)
	assert.Equal(t, []string{"a"}, view.Live)
	assert.Equal(t, first, view.Shared)
	assert.True(t, a.members.IsCurrent(view.Member("future").Address), "it would be joined again")
	assert.False(t, a.calls.Connected(identity.PeerID(future.identity.Public)))

	future.Close(false)
	awaitState(t, a, "future", Dead)
	a.Close(false)
	assert.Equal(t, 1, strings.Count(warnings.String(), "it speaks peer protocol 2, and this peer speaks 1"), warnings.String())
}

func TestAnUnknownCallCountsAsAResponse(t *testing.T) {
	t.Parallel()
	future := Method[int, int]{Name: "future", Patience: time.Minute}
	relay := Method[int, int]{Name: "relay", Patience: time.Minute}
	a := start(t, "a", "x", via())
	b := create(t, configure(t, "b", "x", via(a.Address())))
	Handle(b, relay, func(ctx context.Context, _ Member, n int) (int, error) { return Call(ctx, b, "b", future, n) })
	require.NoError(t, b.Start())
	awaitState(t, a, "b", Alive)

	for _, name := range []string{"a", "b"} {
		a.Suspect(name)
		_, err := Call(t.Context(), a, name, future, 1)
		require.ErrorIs(t, err, ErrUnknownCall)
		assert.Equal(t, Alive, a.View().Member(name).State)
	}
	_, err := Call(t.Context(), a, "b", relay, 1)
	require.ErrorContains(t, err, "does not know the call")
	require.NotErrorIs(t, err, ErrUnknownCall, "b knows the call that it was asked")
}

func TestRealPeersNegotiate(t *testing.T) {
	t.Parallel()
	startWith := func(name string, has Capabilities, seeds ...string) *Mesh {
		cfg := configure(t, name, "x", via(seeds...))
		cfg.Capabilities = has
		m := create(t, cfg)
		assert.Zero(t, m.View().Shared)
		require.NoError(t, m.Start())
		<-m.Introduced()
		return m
	}
	a := startWith("a", both)
	assert.Equal(t, both, a.View().Shared)
	b := startWith("b", both, a.Address())
	awaitState(t, a, "b", Alive)
	assert.Equal(t, both, a.View().Shared)
	assert.Equal(t, both, b.View().Shared)

	old := startWith("old", first, a.Address())
	for _, m := range []*Mesh{a, b} {
		awaitState(t, m, "old", Alive)
		assert.Equal(t, first, m.View().Member("old").Capabilities)
		assert.Equal(t, first, m.View().Shared)
	}

	old.Close(true)
	await(t, func() bool { return len(a.View().Live) == 2 })
	late := startWith("late", both, a.Address())
	awaitState(t, late, "a", Alive)
	await(t, func() bool { return late.View().Shared == first })
	assert.Equal(t, first, a.View().Shared)
}
