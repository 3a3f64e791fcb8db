package datagram

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// testPeer is joined to one other by a link that a test can make lose, repeat or record packets.
type testPeer struct {
	*Endpoint
	other *testPeer
	// copies says how many times a packet that this peer sends arrives.
	copies func(packet []byte) int
	// takes is how long it needs to serve a request, and responds what it answers then.
	takes    time.Duration
	responds func(request []byte) []byte
	served   atomic.Int64
	// estranged makes it take the other for no member.
	estranged bool
}

func (p *testPeer) AddressOf(id peer.ID) (netip.AddrPort, bool) {
	return netip.AddrPort{}, id == p.other.self && !p.estranged
}

func (p *testPeer) Send(packet []byte, _ netip.AddrPort) {
	for range p.copies(packet) {
		p.other.Receive(packet, netip.AddrPort{})
	}
}

func ringOf(t testing.TB, letters string) secret.Ring {
	var text string
	for _, letter := range letters {
		text += strings.Repeat(string(letter), 32) + "\n"
	}
	ring, err := secret.Parse([]byte(text))
	require.NoError(t, err)
	return ring
}

func newTestPeer(t testing.TB, seed byte) *testPeer {
	own, err := identity.New(ed25519.NewKeyFromSeed(bytes.Repeat([]byte{seed}, ed25519.SeedSize)), ringOf(t, "x"))
	require.NoError(t, err)
	p := &testPeer{copies: func([]byte) int { return 1 }, responds: bytes.ToUpper}
	p.Endpoint = New(Config{Identity: own, Link: p, Serve: func(ctx context.Context, _ peer.ID, request []byte) []byte {
		p.served.Add(1)
		loop.Sleep(ctx, p.takes)
		return p.responds(request)
	}})
	t.Cleanup(p.Close)
	return p
}

func newPair(t testing.TB) (caller, server *testPeer) {
	caller = newTestPeer(t, 1)
	server = newTestPeer(t, 2)
	caller.other = server
	server.other = caller
	return caller, server
}

func inPair(t *testing.T, test func(t *testing.T, caller, server *testPeer)) {
	memnet.Bubble(t, func(t *testing.T) {
		caller, server := newPair(t)
		test(t, caller, server)
	})
}

func (p *testPeer) ask(request string) (string, error) {
	response, err := p.Exchange(context.Background(), p.other.self, NewID(), []byte(request))
	return string(response), err
}

func TestMessagesOfEverySizeArriveInPacketsThatNoLinkFragments(t *testing.T) {
	inPair(t, func(t *testing.T, caller, server *testPeer) {
		const ipv6MTU, headers = 1280, 48
		caller.copies = func(packet []byte) int {
			assert.LessOrEqual(t, len(packet)+headers, ipv6MTU)
			return 1
		}
		for _, size := range []int{0, 1, partSize, partSize + 1, MaxSize} {
			response, err := caller.ask(strings.Repeat("a", size))
			require.NoError(t, err)
			assert.Equal(t, strings.Repeat("A", size), response)
		}
		_, err := caller.ask(strings.Repeat("a", MaxSize+1))
		require.ErrorIs(t, err, ErrNeedsConnection)

		server.responds = func([]byte) []byte { return make([]byte, MaxSize+1) }
		_, err = caller.ask("a")
		require.ErrorIs(t, err, ErrNeedsConnection)
	})
}

func TestARequestIsServedOnceHoweverPacketsAreLostOrRepeated(t *testing.T) {
	inPair(t, func(t *testing.T, caller, server *testPeer) {
		var mu sync.Mutex
		random := rand.New(rand.NewPCG(1, 1))
		unreliable := func([]byte) int {
			mu.Lock()
			defer mu.Unlock()
			return []int{0, 1, 1, 1, 1, 1, 1, 1, 2, 3}[random.IntN(10)]
		}
		caller.copies = unreliable
		server.copies = unreliable
		server.takes = 50 * time.Millisecond
		const requests = 300
		answered := 0
		for i := range requests {
			request := strings.Repeat(string(rune('a'+i%26)), i*10)
			before := server.served.Load()
			response, err := caller.ask(request)
			assert.LessOrEqual(t, server.served.Load()-before, int64(1))
			if err == nil {
				answered++
				assert.Equal(t, strings.ToUpper(request), response)
			} else {
				require.ErrorIs(t, err, ErrUnanswered)
			}
		}
		assert.Greater(t, answered, requests*3/4)
	})
}

func TestACallerWaitsOnlyWhileItHearsFromTheOtherSide(t *testing.T) {
	inPair(t, func(t *testing.T, caller, server *testPeer) {
		var sent atomic.Int64
		caller.copies = func([]byte) int {
			sent.Add(1)
			return 1
		}
		server.takes = 2 * time.Second
		_, err := caller.ask("a")
		require.NoError(t, err)
		assert.Less(t, sent.Load(), int64(10))

		start := time.Now()
		server.copies = func([]byte) int {
			if time.Since(start) > time.Second {
				return 0
			}
			return 1
		}
		_, err = caller.ask("a")
		require.ErrorIs(t, err, ErrUnanswered)
		assert.Less(t, time.Since(start), time.Second+maxPause+4*answerTimeout)
	})
}

func TestAResponseThatWasLostIsKeptForAConnectionAndThenForgotten(t *testing.T) {
	inPair(t, func(t *testing.T, caller, server *testPeer) {
		server.copies = func([]byte) int { return 0 }
		server.takes = time.Second
		id := NewID()
		start := time.Now()
		_, err := caller.Exchange(t.Context(), server.self, id, []byte("a"))
		require.ErrorIs(t, err, ErrUnanswered)
		assert.Less(t, time.Since(start), 4*answerTimeout)

		response, found := server.AwaitResponse(t.Context(), caller.self, id)
		assert.True(t, found)
		assert.Equal(t, "A", string(response))
		_, found = server.AwaitResponse(t.Context(), server.self, id)
		assert.False(t, found, "another peer asks for it")

		time.Sleep(rememberFor)
		server.ForgetOld()
		assert.Zero(t, server.inbound.Len())
	})
}

func TestAtItsLimitAPeerSaysThatItIsBusy(t *testing.T) {
	inPair(t, func(t *testing.T, caller, server *testPeer) {
		server.takes = 10 * time.Millisecond
		var asking sync.WaitGroup
		for range maxServing {
			asking.Go(func() {
				_, err := caller.ask("a")
				assert.NoError(t, err)
			})
		}
		synctest.Wait()
		_, err := caller.ask("a")
		require.ErrorIs(t, err, ErrBusy)
		asking.Wait()
		_, err = caller.ask("a")
		require.NoError(t, err)
	})
}

func TestOnlyMembersWithACurrentSecretAreServed(t *testing.T) {
	inPair(t, func(t *testing.T, caller, server *testPeer) {
		for _, step := range []struct {
			caller, server string
			works          bool
		}{{"x", "xy", true}, {"yx", "xy", true}, {"yx", "y", true}, {"x", "y", false}, {"y", "y", true}} {
			require.NoError(t, caller.cfg.Identity.SetRing(ringOf(t, step.caller)))
			require.NoError(t, server.cfg.Identity.SetRing(ringOf(t, step.server)))
			_, err := caller.ask("a")
			assert.Equal(t, step.works, err == nil, "%+v", step)
		}
		server.estranged = true
		served := server.served.Load()
		start := time.Now()
		_, err := caller.ask("a")
		require.ErrorIs(t, err, ErrNeedsConnection)
		assert.Zero(t, time.Since(start))
		assert.Equal(t, served, server.served.Load())
	})
}

func TestPacketsThatAreDamagedOrMeantForAnotherPeerAreIgnored(t *testing.T) {
	inPair(t, func(t *testing.T, caller, server *testPeer) {
		var packet []byte
		caller.copies = func(sent []byte) int {
			packet = sent
			return 0
		}
		caller.send(remote{id: server.self}, 1, kindRequest, []byte("a private name"))
		assert.NotContains(t, string(packet), "private")
		for at := range packet {
			server.Receive(packet[:at], netip.AddrPort{})
			damaged := slices.Clone(packet)
			damaged[at] ^= 1
			server.Receive(damaged, netip.AddrPort{})
		}
		successor := newTestPeer(t, 3)
		successor.other = caller
		successor.Receive(packet, netip.AddrPort{})
		synctest.Wait()
		assert.Zero(t, server.served.Load()+successor.served.Load())

		server.Receive(packet, netip.AddrPort{})
		synctest.Wait()
		assert.EqualValues(t, 1, server.served.Load())
	})
}
