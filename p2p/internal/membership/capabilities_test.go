package membership

import (
	"crypto/ed25519"
	"math"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	first Capabilities = 1
	last  Capabilities = 1 << 63
	both               = first | last
)

func listWith(t *testing.T, own Capabilities, known ...string) *List {
	l := New(Config{Name: "self", RememberDead: time.Hour, Capabilities: own, Known: known})
	t.Cleanup(l.Close)
	appear(l, "self", own)
	return l
}

func appear(l *List, name string, has Capabilities) {
	meta := Meta{Protocol: OldestProtocol, Key: make([]byte, ed25519.PublicKeySize), Capabilities: has}
	l.SetAlive(name, netip.MustParseAddrPort("127.0.0.1:7440"), meta)
}

// sharesAfter checks that what is shared changes to want after just that long, in a new view with a new epoch.
func sharesAfter(t *testing.T, l *List, wait time.Duration, want Capabilities) {
	t.Helper()
	before, start := l.TakeChanges(), time.Now()
	require.NotEqual(t, want, before.Shared)
	<-before.Outdated
	assert.Equal(t, wait, time.Since(start))
	assert.Equal(t, want, l.TakeChanges().Shared)
	assert.Greater(t, l.TakeChanges().Epoch, before.Epoch)
}

func TestHasWantsEveryBit(t *testing.T) {
	assert.True(t, both.Has(last))
	assert.True(t, first.Has(0))
	assert.False(t, first.Has(both))
}

func TestACapabilityIsWithdrawnAtOnceAndReturnsAfterTheDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := listWith(t, both)
		l.Introduced()
		appear(l, "new", math.MaxUint64)
		require.Equal(t, both, l.TakeChanges().Shared)

		appear(l, "old", first)
		l.SetSuspect("old", true)
		time.Sleep(time.Hour)
		require.Equal(t, first, l.TakeChanges().Shared, "a suspect peer is still live")

		l.SetGone("old")
		time.Sleep(sharingDelay - time.Second)
		appear(l, "old", first)
		time.Sleep(time.Minute)
		require.Equal(t, first, l.TakeChanges().Shared)
		appear(l, "old", both)
		sharesAfter(t, l, sharingDelay, both)

		appear(l, "old", 0)
		assert.Zero(t, l.TakeChanges().Shared)
	})
}

func TestEachCapabilityHasItsOwnDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := listWith(t, both)
		appear(l, "older", 0)
		appear(l, "old", last)
		l.Introduced()
		l.SetGone("older")
		time.Sleep(time.Second)
		l.SetGone("old")
		sharesAfter(t, l, sharingDelay-time.Second, last)
		sharesAfter(t, l, time.Second, both)
	})
}

func TestARestartedPeerSharesNothingUntilItHasMetTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		meeting, alone := listWith(t, both, "127.0.0.1:1"), listWith(t, both, "127.0.0.1:1")
		meeting.Introduced()
		appear(meeting, "other", both)
		assert.Zero(t, meeting.TakeChanges().Shared, "the rest of the member list may be on its way")
		meeting.Introduced()
		assert.Equal(t, both, meeting.TakeChanges().Shared)

		time.Sleep(sharingDelay - time.Second)
		alone.Introduced()
		assert.Zero(t, alone.TakeChanges().Shared)
		time.Sleep(time.Second)
		alone.Introduced()
		assert.Equal(t, both, alone.TakeChanges().Shared)
	})
}

func TestAJoiningPeerEndsItsDelayWithTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		earlier := listWith(t, both)
		earlier.Introduced()
		appear(earlier, "old", first)
		earlier.SetGone("old")
		time.Sleep(time.Minute)

		joiner := listWith(t, both)
		require.NoError(t, joiner.MergeState(earlier.LocalState(), true))
		joiner.Introduced()
		require.Equal(t, first, joiner.TakeChanges().Shared)
		sharesAfter(t, joiner, sharingDelay-time.Minute, both)
		synctest.Wait()
		assert.Equal(t, both, earlier.TakeChanges().Shared)

		require.NoError(t, joiner.MergeState(exchangedState{delays{last: time.Second}}.encode(), false))
		assert.Equal(t, both, joiner.TakeChanges().Shared, "a routine exchange withdrew it")
		require.NoError(t, joiner.MergeState(exchangedState{delays{last: math.MaxInt64}}.encode(), true))
		sharesAfter(t, joiner, sharingDelay, both)
	})
}
