package gossip

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

func TestAnotherClusterThatInheritsAnAddressIsLeftAlone(t *testing.T) {
	for name, other := range map[string]setup{"same secret": {cluster: "b"}, "other secret": {secret: "y"}} {
		t.Run(name, func(t *testing.T) {
			inLab(t, func(t *testing.T, l *lab) {
				ours := l.form("a", 4, setup{cluster: "a"})
				theirs := l.form("b", 2, other)
				ours[3].stop()
				other.host = ours[3].host
				other.seeds = []string{"b0"}
				heir := l.start("heir", other)
				ours = ours[:3]
				theirs = append(theirs, heir)

				for range 90 {
					time.Sleep(time.Second)
					for _, p := range ours {
						require.NoError(t, p.Conflict())
						require.Zero(t, p.sees(heir))
						require.Zero(t, heir.sees(p))
					}
				}
				l.awaitMesh(0, ours...)
				l.awaitMesh(0, theirs...)
				require.NoError(t, heir.Conflict())
				heir.Leave()
				heir.stop()
				assert.Zero(t, l.connectionsTo(heir, time.Minute))
			})
		})
	}
}

func TestASeedOfAnotherClusterIsReported(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		a := l.start("a", setup{cluster: "a"})
		b := l.start("b", setup{cluster: "b", seeds: []string{"a"}})
		time.Sleep(2 * time.Minute)
		require.ErrorContains(t, b.Conflict(), "--cluster-id")
		require.NoError(t, a.Conflict())
		l.awaitMesh(0, a)
		l.awaitMesh(0, b)
	})
}

func TestAPeerWithoutAnIDJoinsAnyClusterButMergesNone(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		a := l.start("a", setup{cluster: "a"})
		plain := l.start("plain", setup{seeds: []string{"a"}})
		late := l.start("late", setup{cluster: "a", seeds: []string{"plain"}})
		l.awaitMesh(10*time.Second, a, plain, late)

		b := l.start("b", setup{cluster: "b", seeds: []string{"plain"}})
		time.Sleep(3 * time.Minute)
		assert.True(t, plain.sees(b).State != "", "the peer without an id has met both")
		assert.Zero(t, a.sees(b))
		assert.Zero(t, b.sees(a))
	})
}

func TestAPeerWhoseSecretIsCorrectedTriesAgain(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		peers := l.form("n", 3, setup{})
		require.NoError(t, peers[0].SetRing(ringOf(t, "y"))) // it has no seed but itself
		l.awaitMesh(time.Minute, peers[0])
		time.Sleep(2 * time.Minute)
		require.ErrorIs(t, peers[0].Conflict(), identity.ErrOtherSecret)
		require.NoError(t, peers[0].SetRing(ringOf(t, "x")))
		assert.Len(t, peers[0].missingMembers(nil), 2)
		l.awaitMesh(10*time.Second, peers...)
	})
}
