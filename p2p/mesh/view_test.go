package mesh

import (
	"crypto/ed25519"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

// listing returns a Mesh that has only a member list, with the members 0 to size-1. It is member 0.
func listing(size int) *Mesh {
	m := &Mesh{members: membership.New(membership.Config{Name: numbered(0)})}
	for i := range size {
		gossipOf(m, i, membership.Meta{})
	}
	m.view.Store(new(View).next(m.members.TakeChanges()))
	return m
}

func numbered(i int) string { return fmt.Sprint("n", i) }

func gossipOf(m *Mesh, i int, meta membership.Meta) {
	meta.Key = binary.BigEndian.AppendUint64(make([]byte, ed25519.PublicKeySize-8), uint64(i)<<8|uint64(meta.Boot&1))
	m.members.SetAlive(numbered(i), netip.MustParseAddrPort("127.0.0.1:7440"), meta)
}

func TestViewsAndTheirChangesFollowTheList(t *testing.T) {
	const size = 20
	random := rand.New(rand.NewPCG(1, 2))
	m := listing(size / 2)
	followed := map[string]Member{}
	var older *View
	for range 300 {
		for range random.IntN(5) {
			switch i := random.IntN(size); random.IntN(6) {
			case 0:
				m.members.SetGone(numbered(i))
			case 1:
				m.members.SetSuspect(numbered(i), random.IntN(2) == 0)
			case 2:
				m.members.ForgetDead(time.Now().Add(time.Hour))
			default:
				gossipOf(m, i, membership.Meta{Boot: random.Int64N(2), Room: random.Int64N(2), Draining: random.IntN(4) == 0})
			}
		}
		view := m.View()
		for before, after := range view.ChangesSince(older) {
			name := max(before.Name, after.Name)
			require.Equal(t, followed[name], before)
			require.NotEqual(t, before, after)
			followed[name] = after
		}
		older = view

		var live, responsive []string
		for i := range size {
			var want Member
			if listed := m.members.Member(numbered(i)); listed.Name != "" {
				want = memberOf(listed)
			}
			require.Equal(t, want, view.Member(numbered(i)))
			require.Equal(t, want, followed[numbered(i)])
			if want.Live() {
				live = append(live, want.Name)
				require.Equal(t, want, view.memberByID(want.id))
			}
			if want.Responsive() {
				responsive = append(responsive, want.Name)
			}
		}
		slices.Sort(live)
		slices.Sort(responsive)
		require.Equal(t, live, view.Live)
		require.Equal(t, responsive, view.Responsive)
		require.ElementsMatch(t, live, slices.Concat(view.Responsive, view.Suspects))
		require.Len(t, view.nameByID, len(live))
	}
}

func TestARestartOrAChangeOfRoomIsNoChangeOfPlacement(t *testing.T) {
	m := listing(2)
	before := m.View()
	gossipOf(m, 1, membership.Meta{Boot: 1, Room: 1})
	m.Suspect("n1")
	assert.Greater(t, m.View().Epoch, before.Epoch)
	assert.Equal(t, before.PlacementEpoch, m.View().PlacementEpoch)
	assert.True(t, before.Member("n1").PlacesLike(m.View().Member("n1")))

	for _, meta := range []membership.Meta{{Zone: "a"}, {Draining: true}, {Durable: true}, {Capacity: 1}, {Platform: "a"}, {Leaving: true}} {
		m := listing(2)
		before := m.View()
		gossipOf(m, 1, meta)
		assert.Greater(t, m.View().PlacementEpoch, before.PlacementEpoch, meta)
		assert.False(t, before.Member("n1").PlacesLike(m.View().Member("n1")), meta)
	}
}

func TestALargeMeshGetsFiveViewsASecondAndItsOwnChangesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := listing(100)
		defer m.members.Close()
		views := map[*View]bool{}
		for room := range int64(1000) {
			gossipOf(m, 1, membership.Meta{Room: room})
			time.Sleep(time.Millisecond)
			synctest.Wait()
			views[m.View()] = true
		}
		assert.Len(t, views, 1+5)
		assert.EqualValues(t, 999, m.View().Member("n1").Room)

		m.Suspect("n2")
		assert.NotContains(t, m.View().Responsive, "n2")
		gossipOf(m, 0, membership.Meta{Draining: true})
		assert.True(t, m.View().Member("n0").Draining)
		gossipOf(m, 100, membership.Meta{})
		m.members.Introduced()
		assert.Contains(t, m.View().Live, "n100")
	})
}

func BenchmarkNextViewOf5000(b *testing.B) {
	m := listing(5000)
	var room int64
	for b.Loop() {
		room++
		older := m.View()
		gossipOf(m, 0, membership.Meta{Room: room})
		for range m.View().ChangesSince(older) {
			continue
		}
	}
}
