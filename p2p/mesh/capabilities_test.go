package mesh

import (
	"crypto/ed25519"
	"math"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	first Capabilities = 1
	last  Capabilities = 1 << 63
	both               = first | last
)

func rosterWith(t *testing.T, own Capabilities, known ...string) *roster {
	r := newRoster(Config{Name: "self", RememberDead: time.Hour, Capabilities: own, Known: known})
	t.Cleanup(r.close)
	appear(r, "self", own)
	return r
}

func appear(r *roster, name string, has Capabilities) {
	about := meta{Protocol: oldestProtocol, Key: make([]byte, ed25519.PublicKeySize), Capabilities: has}
	r.alive(name, netip.MustParseAddrPort("127.0.0.1:7440"), about)
}

// sharesAfter checks that what is shared changes to want after just that long, in a new view with a new epoch.
func sharesAfter(t *testing.T, r *roster, wait time.Duration, want Capabilities) {
	t.Helper()
	before, start := r.view(), time.Now()
	require.NotEqual(t, want, before.Shared)
	<-before.Outdated
	assert.Equal(t, wait, time.Since(start))
	assert.Equal(t, want, r.view().Shared)
	assert.Greater(t, r.view().Epoch, before.Epoch)
}

func TestHasWantsEveryBit(t *testing.T) {
	assert.True(t, both.Has(last))
	assert.True(t, first.Has(0))
	assert.False(t, first.Has(both))
}

func TestACapabilityIsWithdrawnAtOnceAndReturnsAfterTheDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := rosterWith(t, both)
		r.introduced()
		appear(r, "new", math.MaxUint64)
		require.Equal(t, both, r.view().Shared)

		appear(r, "old", first)
		r.suspect("old", true)
		time.Sleep(time.Hour)
		require.Equal(t, first, r.view().Shared, "a suspect peer is still live")

		r.gone("old")
		time.Sleep(sharingDelay - time.Second)
		appear(r, "old", first)
		time.Sleep(time.Minute)
		require.Equal(t, first, r.view().Shared)
		appear(r, "old", both)
		sharesAfter(t, r, sharingDelay, both)

		appear(r, "old", 0)
		assert.Zero(t, r.view().Shared)
	})
}

func TestEachCapabilityHasItsOwnDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := rosterWith(t, both)
		appear(r, "older", 0)
		appear(r, "old", last)
		r.introduced()
		r.gone("older")
		time.Sleep(time.Second)
		r.gone("old")
		sharesAfter(t, r, sharingDelay-time.Second, last)
		sharesAfter(t, r, time.Second, both)
	})
}

func TestARestartedPeerSharesNothingUntilItHasMetTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		meeting, alone := rosterWith(t, both, "127.0.0.1:1"), rosterWith(t, both, "127.0.0.1:1")
		meeting.introduced()
		appear(meeting, "other", both)
		assert.Zero(t, meeting.view().Shared, "the rest of the roster may be on its way")
		meeting.introduced()
		assert.Equal(t, both, meeting.view().Shared)

		time.Sleep(sharingDelay - time.Second)
		alone.introduced()
		assert.Zero(t, alone.view().Shared)
		time.Sleep(time.Second)
		alone.introduced()
		assert.Equal(t, both, alone.view().Shared)
	})
}

func TestAJoiningPeerEndsItsDelayWithTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		witness := rosterWith(t, both)
		witness.introduced()
		appear(witness, "old", first)
		witness.gone("old")
		time.Sleep(time.Minute)

		joiner := rosterWith(t, both)
		joiner.inherit(witness.delays(), true)
		joiner.introduced()
		require.Equal(t, first, joiner.view().Shared)
		sharesAfter(t, joiner, sharingDelay-time.Minute, both)
		synctest.Wait()
		assert.Equal(t, both, witness.view().Shared)

		joiner.inherit(delays{last: time.Second}, false)
		assert.Equal(t, both, joiner.view().Shared, "a routine exchange withdrew it")
		joiner.inherit(delays{last: math.MaxInt64}, true)
		sharesAfter(t, joiner, sharingDelay, both)
	})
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

func TestTheLongestZoneLeavesRoomForEverythingElse(t *testing.T) {
	about := meta{Protocol: oldestProtocol, Key: make([]byte, ed25519.PublicKeySize)}
	about.Zone = strings.Repeat("z", 256)
	about.Zone += strings.Repeat("z", maxMetaSize-len(about.encode()))
	about.Capabilities = math.MaxUint64
	about = about.speaking(Versions{Min: oldestProtocol, Max: math.MaxInt})
	require.True(t, about.fits())

	about = about.with(Offer{Capacity: math.MaxInt64, Room: math.MaxInt64, Draining: true, Durable: true})
	about.Leaving = true
	assert.LessOrEqual(t, len(about.encode()), memberlist.MetaMaxSize)
}
