package membership

import (
	"crypto/ed25519"
	"math"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var otherAddress = netip.MustParseAddrPort("127.0.0.2:7440")

func other(l *List) Member { return l.Member("other") }

func TestOnlyAResponseOrARestartEndsSuspicion(t *testing.T) {
	l := listWith(t, 0)
	l.SetAlive("other", otherAddress, Meta{Boot: 1})
	l.SetSuspect("other", true)
	l.SetAlive("other", otherAddress, Meta{Boot: 1, Draining: true})
	assert.Equal(t, Suspect, other(l).State)
	l.SetSuspect("other", false)
	assert.Equal(t, Draining, other(l).State)
	l.SetSuspect("other", true)
	l.SetAlive("other", otherAddress, Meta{Boot: 2})
	assert.Equal(t, Alive, other(l).State)
}

func TestTheEpochIgnoresSuspicionAndRoom(t *testing.T) {
	l := listWith(t, 0)
	l.SetAlive("other", otherAddress, Meta{})
	before := l.TakeChanges()
	l.SetSuspect("other", true)
	l.SetAlive("other", otherAddress, Meta{Room: 1})
	<-before.Outdated
	assert.Equal(t, before.Epoch, l.Epoch())
	l.SetGone("other")
	assert.Greater(t, l.Epoch(), before.Epoch)
}

func TestRetiringAffectsOnlyTheNamedRun(t *testing.T) {
	l := listWith(t, 0)
	l.SetAlive("other", otherAddress, Meta{Boot: 2})
	l.Retire("other", 1)
	assert.False(t, other(l).Meta.Draining)
	l.Retire("other", 2)
	assert.True(t, other(l).Meta.Draining)
}

func TestTheDeadAreForgottenButNotTheIncompatible(t *testing.T) {
	l := listWith(t, 0)
	tomorrow := time.Now().Add(24 * time.Hour)
	assert.True(t, l.SetIncompatible("other", otherAddress, Meta{}))
	assert.False(t, l.SetIncompatible("other", otherAddress, Meta{}))
	l.ForgetDead(tomorrow)
	assert.Equal(t, Incompatible, other(l).State)

	l.SetGone("other")
	l.ForgetDead(time.Now())
	assert.Equal(t, Dead, other(l).State)
	l.ForgetDead(tomorrow)
	assert.Zero(t, other(l))
}

func TestTheLongestZoneLeavesRoomForEverythingElse(t *testing.T) {
	meta := Meta{Protocol: OldestProtocol, Key: make([]byte, ed25519.PublicKeySize), Zone: strings.Repeat("z", 256)}
	longest := meta.Zone + strings.Repeat("z", maxMetaSize-len(meta.Encode()))
	meta.Capabilities = math.MaxUint64
	meta.Cluster = math.MaxUint64
	meta.SetVersions(Versions{Min: OldestProtocol, Max: math.MaxInt})
	require.NoError(t, meta.SetZone(longest))
	require.ErrorContains(t, meta.SetZone(longest+"z"), "too long")
	assert.Equal(t, longest, meta.Zone)

	meta.Capacity = math.MaxInt64
	meta.Room = math.MaxInt64
	meta.Draining = true
	meta.Durable = true
	meta.Leaving = true
	assert.LessOrEqual(t, len(meta.Encode()), memberlist.MetaMaxSize)
}

func FuzzMeta(f *testing.F) {
	f.Add(Meta{Protocol: OldestProtocol, Key: make([]byte, ed25519.PublicKeySize), Zone: "a", Draining: true}.Encode())
	f.Add(Meta{Protocol: NewestProtocol + 1}.Encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		meta, err := DecodeMeta(data, Versions{Min: OldestProtocol, Max: NewestProtocol})
		l := New(Config{Name: "self"})
		if err != nil {
			l.SetIncompatible("other", otherAddress, meta)
			require.False(t, other(l).State.Live())
			return
		}
		l.SetAlive("other", otherAddress, meta)
		require.Equal(t, !meta.Leaving, other(l).State.Live())
	})
}

func TestTheChecksumCoversOnlyWhatRunningMembersHaveGossiped(t *testing.T) {
	plain := listWith(t, 0)
	plain.SetAlive("other", otherAddress, Meta{Boot: 2})
	eventful := listWith(t, 0)
	eventful.SetAlive("dead", otherAddress, Meta{})
	eventful.SetGone("dead")
	eventful.SetAlive("other", otherAddress, Meta{Boot: 1})
	assert.NotEqual(t, plain.Checksum(), eventful.Checksum())
	eventful.SetAlive("other", otherAddress, Meta{Boot: 2})
	eventful.SetSuspect("other", true)
	eventful.Retire("other", 2)
	assert.Equal(t, plain.Checksum(), eventful.Checksum())
}

func TestAKnownAddressOutlastsItsMemberUnlessThatLeft(t *testing.T) {
	l := listWith(t, 0)
	l.SetAlive("other", otherAddress, Meta{})
	l.SetGone("other")
	l.ForgetDead(time.Now().Add(24 * time.Hour))
	require.Len(t, l.FormerAddresses(), 1)
	assert.False(t, l.FormerAddresses()[0].Listed)

	l.SetAlive("other", otherAddress, Meta{Leaving: true})
	l.ForgetDead(time.Now().Add(24 * time.Hour))
	assert.Empty(t, l.FormerAddresses())
	assert.Equal(t, []string{otherAddress.String()}, l.KnownAddresses())
}
