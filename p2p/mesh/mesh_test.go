package mesh

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/hashicorp/memberlist.(*Memberlist).probeNode"))
}

func echo() Method[string, string] {
	return Method[string, string]{Name: "echo", Patience: time.Minute}
}

func ringOf(t *testing.T, letters string) secret.Ring {
	t.Helper()
	var text strings.Builder
	for _, letter := range letters {
		text.WriteString(strings.Repeat(string(letter), 32) + "\n")
	}
	ring, err := secret.Parse([]byte(text.String()))
	require.NoError(t, err)
	return ring
}

func start(t *testing.T, name, secrets string, seeds func() []string) *Mesh {
	t.Helper()
	m := create(t, configure(t, name, secrets, seeds))
	require.NoError(t, m.Start())
	return m
}

func configure(t *testing.T, name, secrets string, seeds func() []string) Config {
	t.Helper()
	_, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	return Config{
		Name: name, Listen: "127.0.0.1:0", Key: key, Ring: ringOf(t, secrets), RememberDead: time.Hour, Log: slog.New(slog.DiscardHandler),
		Seeds: func(context.Context) []string { return seeds() },
	}
}

// create returns a peer that has not started.
func create(t *testing.T, cfg Config) *Mesh {
	t.Helper()
	m, err := New(cfg)
	require.NoError(t, err)
	Handle(m, echo(), func(ctx context.Context, _ Member, text string) (string, error) {
		switch text {
		case "hang":
			<-ctx.Done()
		case "fail":
			return "", errors.New("as asked")
		}
		return cfg.Name + " " + text, nil
	})
	t.Cleanup(func() {
		if m.ctx.Err() == nil {
			m.Close(false)
		}
	})
	return m
}

func via(addresses ...string) func() []string { return func() []string { return addresses } }

func await(t *testing.T, holds func() bool) {
	t.Helper()
	require.Eventually(t, holds, time.Minute, 10*time.Millisecond)
}

func awaitState(t *testing.T, m *Mesh, name string, state State) {
	t.Helper()
	await(t, func() bool { return m.View().Member(name).State == state })
}

func TestPeersStartInAnyOrderAndCallEachOther(t *testing.T) {
	t.Parallel()
	var later atomic.Pointer[[]string]
	later.Store(&[]string{"127.0.0.1:1"})
	a := start(t, "a", "x", func() []string { return *later.Load() })
	<-a.Introduced()
	b := start(t, "b", "x", via())
	_, port, err := net.SplitHostPort(b.Address())
	require.NoError(t, err)
	later.Store(&[]string{"localhost:" + port})
	awaitState(t, a, "b", Alive)
	assert.Equal(t, []string{b.Address()}, a.KnownAddresses())

	for _, name := range []string{"a", "b"} {
		reply, err := Call(t.Context(), a, name, echo(), "hello")
		require.NoError(t, err)
		assert.Equal(t, name+" hello", reply)
	}
	_, err = Call(t.Context(), a, "b", echo(), "fail")
	require.EqualError(t, err, "peer b: echo: as asked")
	require.NotErrorIs(t, err, ErrUnknownCall)
	_, err = Call(t.Context(), a, "b", echo(), strings.Repeat("x", rpc.MaxMessageSize))
	require.ErrorContains(t, err, "past the limit")
}

func TestSuspicionLeavingAndDying(t *testing.T) {
	t.Parallel()
	a := start(t, "a", "x", via())
	b := start(t, "b", "x", via(a.Address()))
	c := start(t, "c", "x", via(a.Address()))
	awaitState(t, a, "c", Alive)
	awaitState(t, a, "b", Alive)

	before := a.View().Member("b").Since
	_, err := Call(t.Context(), a, "b", Method[string, string]{Name: "echo", Patience: 50 * time.Millisecond}, "hang")
	require.Error(t, err)
	assert.True(t, a.View().Member("b").Since.After(before), "it was never suspected")
	awaitState(t, a, "b", Alive)

	require.NoError(t, b.SetZone("moved"))
	b.SetOffer(Offer{Capacity: 5, Draining: true})
	awaitState(t, a, "b", Draining)
	assert.Equal(t, "moved", a.View().Member("b").Zone)
	b.Close(true)
	awaitState(t, a, "b", Left)
	c.Close(false)
	awaitState(t, a, "c", Dead)
	assert.Equal(t, []string{"a"}, a.View().Live)
}

func TestTheDHTFindsWhatWasAnnounced(t *testing.T) {
	t.Parallel()
	a := start(t, "a", "x", via())
	b := start(t, "b", "x", via(a.Address()))
	c := start(t, "c", "x", via(a.Address()))
	find := func(key string) (names []string) {
		c.Find(t.Context(), key, func(m Member) bool { names = append(names, m.Name); return true })
		return names
	}
	b.Announce("sha256:held")
	await(t, func() bool { return len(find("sha256:held")) > 0 })
	assert.Equal(t, []string{"b"}, find("sha256:held"))
	assert.Empty(t, find("sha256:absent"))
	b.Close(true)
	await(t, func() bool { return len(find("sha256:held")) == 0 })
}

// handshake connects two peers' blob ends.
func handshake(t *testing.T, client, server *Mesh, expect Member) error {
	t.Helper()
	served := make(chan error, 1)
	go func() {
		conn, err := server.BlobListener().Accept()
		if err == nil {
			defer conn.Close()
			err = tls.Server(conn, server.TLS(nil)).HandshakeContext(t.Context())
		}
		served <- err
	}()
	conn, err := (&tls.Dialer{Config: client.TLS(&expect)}).DialContext(t.Context(), "tcp", server.BlobListener().Addr().String())
	if err == nil {
		defer conn.Close()
	}
	return errors.Join(err, <-served)
}

func TestAnotherSecretGetsNothingOnAnyPort(t *testing.T) {
	t.Parallel()
	a := start(t, "a", "x", via())
	stranger := start(t, "stranger", "yx", via(a.Address())) // it accepts a's secret, but a does not accept its own
	await(t, func() bool { return errors.Is(a.Trouble(), identity.ErrOtherSecret) })
	assert.Equal(t, []string{"a"}, a.View().Live)

	target := a.View().Member("a")
	_, err := stranger.calls.Call(t.Context(), rpc.Target{ID: target.id, Address: target.callAddress}, ping.Name, time.Minute, nil)
	require.ErrorIs(t, err, rpc.ErrNoResponse)
	require.ErrorIs(t, handshake(t, stranger, a, target), identity.ErrOtherSecret)

	friend := start(t, "friend", "x", via())
	require.NoError(t, handshake(t, friend, a, target))
	require.ErrorContains(t, handshake(t, friend, a, friend.View().Member("friend")), "another peer")
}

func TestRetiringASecretDisconnectsPeersThatHaveNoOther(t *testing.T) {
	t.Parallel()
	a := start(t, "a", "xy", via())
	moving := start(t, "moving", "yx", via(a.Address()))
	left := start(t, "left", "x", via(a.Address()))
	call := func(from *Mesh) error { _, err := Call(t.Context(), from, "a", echo(), "hello"); return err }
	await(t, func() bool { return call(moving) == nil && call(left) == nil })
	require.NoError(t, a.SetRing(ringOf(t, "y")))
	require.NoError(t, call(moving))
	require.Error(t, call(left))
}
