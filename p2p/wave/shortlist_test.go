package wave

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheShortlistGivesNewcomersAsGoodAParentAsTheWholeTreeWould(t *testing.T) {
	for _, size := range []int64{20 << 10, 1 << 20, 400 << 20} {
		random := rand.New(rand.NewPCG(1, 2))
		var w Wave
		now := time.Unix(1, 0)
		var reports []Report
		for i := range 3 * maxScanned {
			r := Report{Peer: fmt.Sprint("n", i), Zone: fmt.Sprint(random.IntN(3)), Size: size}
			if len(w.members) > maxScanned {
				newcomer := &member{name: r.Peer, zone: r.Zone, sequence: Ticket{Zone: w.zones[r.Zone], Start: w.lastStart + 1}}
				got := w.costOf(w.parentForNewcomer(newcomer, nil), newcomer, nil)
				require.Zero(t, got.comparePlace(w.costOf(w.bestParent(newcomer, nil), newcomer, nil)), "%s of %d bytes", r.Peer, size)
				require.LessOrEqual(t, len(w.shortlist(r.Zone)), shortlistInZone+2*shortlistElsewhere)
			}
			advice := w.Advise(now, r)
			require.Equal(t, i == 0, advice.Lease)
			r.Ticket = advice.Ticket
			reports = append(reports, r)
			if ended := reports[random.IntN(len(reports))]; i > 10 && i%5 == 0 && ended.Peer != "n0" {
				ended.State = []State{Complete, Abandoned}[i%2]
				w.Advise(now, ended)
			}
		}
		assert.True(t, w.Empty(now.Add(2*holderLifetime)))
		assert.Empty(t, w.heaps)
	}
}

func TestOnlyTheFirstMembersOfALargeTreeAndItsLeaseHolderAreNotQuiet(t *testing.T) {
	var w Wave
	now := time.Unix(1, 0)
	var everybody []string
	for i := range 2 * quietFrom {
		everybody = append(everybody, fmt.Sprint("n", i))
		require.Equal(t, i >= quietFrom, w.Advise(now, Report{Peer: everybody[i], Size: 1 << 20}).Quiet)
	}
	advice := w.Advise(now, Report{Peer: "last", Size: 1 << 20, Avoid: everybody})
	assert.True(t, advice.Lease)
	assert.False(t, advice.Quiet)
}
