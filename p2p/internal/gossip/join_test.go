package gossip

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

const largeMesh = 40

func TestThreePeersRetryADeadOneAndNoneRetriesOneThatLeftOrWasRetired(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		peers := l.form("n", largeMesh, setup{})
		rest := peers[:largeMesh-3]
		dead := peers[largeMesh-3]
		left := peers[largeMesh-2]
		retired := peers[largeMesh-1]
		left.Leave()
		for _, p := range []*peer{dead, left, retired} {
			p.stop()
		}
		l.awaitMesh(time.Minute, rest...)
		rest[1].Retire(retired.cfg.Name, retired.meta().Boot)
		time.Sleep(3 * time.Second)
		// Gossip misses a peer now and then, which may then retry once in each of two rounds.
		missedLeave := count(rest, func(p *peer) bool { return p.sees(left).State != membership.Left })
		missedRetirement := count(rest, func(p *peer) bool { return !p.sees(retired).Meta.Draining })
		require.LessOrEqual(t, missedLeave, 2)
		require.LessOrEqual(t, missedRetirement, 2)
		require.Zero(t, count(rest, func(p *peer) bool { return p.sees(dead).Meta.Draining }))

		assert.LessOrEqual(t, l.connectionsTo(left, stableJoinInterval+time.Second), 2*missedLeave)
		assert.LessOrEqual(t, l.connectionsTo(retired, stableJoinInterval+time.Second), 2*missedRetirement)
		assert.InDelta(t, 4*retriers, l.connectionsTo(dead, 4*stableJoinInterval), retriers)

		before := dead.host.Stats().Accepted
		returned := l.start(dead.cfg.Name, setup{host: dead.host}) // it knows nobody
		l.await(stableJoinInterval+time.Second, "it is found", func() bool { return returned.cfg.Members.Size() > len(rest) })
		l.awaitMesh(30*time.Second, append(rest, returned)...)
		assert.LessOrEqual(t, dead.host.Stats().Accepted-before, 2*retriers)
	})
}

func TestASeedThatIsDownIsRetriedByAFewPeersInEachRound(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		peers := l.form("n", largeMesh, setup{})
		peers[0].Leave()
		peers[0].stop()
		l.awaitMesh(time.Minute, peers[1:]...)
		const rounds = 10
		assert.Less(t, l.connectionsTo(peers[0], rounds*stableJoinInterval), 3*rounds*retriers)
		peers[0] = l.start("n0", setup{host: peers[0].host})
		l.awaitMesh(time.Minute, peers...)
	})
}

func TestAPartitionHealsWithFewExchanges(t *testing.T) {
	for _, side := range []int{2, smallMesh + 1} {
		t.Run(fmt.Sprint(side), func(t *testing.T) {
			inLab(t, func(t *testing.T, l *lab) {
				peers := l.form("n", 2*side, setup{})
				heal := l.network.Partition(hostsOf(peers[:side]), hostsOf(peers[side:]))
				l.awaitMesh(3*time.Minute, peers[:side]...)
				l.awaitMesh(3*time.Minute, peers[side:]...)
				time.Sleep(35 * time.Second) // memberlist stops gossiping to the dead after 30 s
				before := peers[1].host.Stats().Dialed
				heal()
				l.awaitMesh(30*time.Second, peers...)
				assert.LessOrEqual(t, peers[1].host.Stats().Dialed-before, 2*exchangeBurst)
			})
		})
	}
}

func TestAPeerThatJoinsDoesNotGossipTheWholeMesh(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		peers := l.form("n", largeMesh, setup{})
		joiner := l.start("joiner", setup{seeds: []string{"n0", "n1", "n2", "n3"}})
		<-joiner.Introduced()
		assert.LessOrEqual(t, joiner.backlog.Load().NumQueued(), 1)
		l.awaitMesh(30*time.Second, append(peers, joiner)...)
		assert.Equal(t, 1, joiner.host.Stats().Dialed, "one seed is enough")

		joiner.stop()
		restarted := l.start("joiner", setup{host: joiner.host, seeds: []string{"n0"}})
		l.await(3*time.Second, "the restart has spread", func() bool {
			return count(peers, func(p *peer) bool { return p.sees(restarted).Meta.Boot != restarted.meta().Boot }) <= 2
		})
	})
}

func TestListsAreExchangedRarelyUnlessNewsWasMissed(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		peers := l.form("n", 6, setup{})
		before := peers[5].host.Stats().Dialed
		time.Sleep(5 * PushPullInterval(len(peers)))
		assert.LessOrEqual(t, peers[5].host.Stats().Dialed-before, 5)

		for room := range int64(3) {
			heal := l.network.Block(memnet.Rule{To: hostsOf(peers[5:]), Protocol: "udp"})
			peers[0].Update(func(self *membership.Meta) { self.Room = room + 1 })
			time.Sleep(2 * time.Second)
			heal()
			l.await(repairAfter+time.Second, "the list is repaired", func() bool { return peers[5].sees(peers[0]).Meta.Room == room+1 })
			time.Sleep(3 * time.Second)
		}
	})
}

func TestNewsSpreadsWithoutUDP(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		l.network.Block(memnet.Rule{Protocol: "udp"})
		peers := l.form("n", 2, setup{})
		time.Sleep(2 * time.Minute)
		for room := range int64(3) {
			peers[0].Update(func(self *membership.Meta) { self.Room = room + 1 })
			l.await(minExchangeInterval+time.Second, "it has spread", func() bool { return peers[1].sees(peers[0]).Meta.Room == room+1 })
		}
	})
}

func TestPushPullInterval(t *testing.T) {
	for members, minutes := range map[int]int{0: 1, 32: 1, 33: 2, 64: 2, 65: 3, 1000: 6, 5000: 9} {
		assert.Equal(t, time.Duration(minutes)*time.Minute, PushPullInterval(members), members)
	}
}
