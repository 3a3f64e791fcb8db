package gossip

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

func TestAPeerThatHasStalledHoldsBackDeaths(t *testing.T) {
	members := membership.New(membership.Config{Name: "self"})
	for _, name := range []string{"early", "refuting", "silent", "late"} {
		members.SetAlive(name, netip.MustParseAddrPort("127.0.0.1:1"), metaOf(""))
	}
	var measured stalls
	d := newDeaths(members, &measured)
	now := time.Now()
	tickFor := func(span time.Duration) {
		for range span / tickInterval {
			now = now.Add(tickInterval + time.Millisecond)
			measured.tick(now)
			d.release(now)
		}
	}
	tickFor(time.Minute)
	d.declare("early", now)
	assert.Equal(t, membership.Dead, members.Member("early").State)

	now = now.Add(tickInterval + 2*time.Second) // memberlist's timers run before the next tick
	d.declare("refuting", now)
	d.declare("silent", now)
	measured.tick(now)
	tickFor(15 * time.Second)
	assert.Equal(t, membership.Suspect, members.Member("silent").State)
	d.refute("refuting")
	tickFor(10 * time.Second)
	assert.Equal(t, membership.Dead, members.Member("silent").State)
	assert.True(t, members.Member("refuting").State.Live())

	tickFor(2 * time.Minute)
	d.declare("late", now)
	assert.Equal(t, membership.Dead, members.Member("late").State, "the stall is long past")
}

func TestPeersThatStallWaitLongerForEachOther(t *testing.T) {
	inLab(t, func(t *testing.T, l *lab) {
		peers := l.form("n", 5, setup{})
		for _, p := range peers {
			p.host.SetLink(memnet.Link{Latency: 300 * time.Millisecond})
		}
		// CPU takes no fake time, so the latency stands for the delay of a stall, and this for its measurement.
		for range 60 {
			for _, p := range peers {
				p.transport.stalls.tick(time.Now().Add(-3 * time.Second))
				p.transport.stalls.tick(time.Now())
			}
			time.Sleep(time.Second)
			for _, p := range peers {
				require.Zero(t, p.memberlist.GetHealthScore(), "a probe has failed")
			}
		}
	})
}
