package flow_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/clock"
	"github.com/kuik-mesh/kuik-mesh/sim/internal/flow"
)

type lab struct {
	clock.Clock
	network *flow.Network
	ends    map[*flow.Flow]float64
}

func newLab() *lab {
	l := &lab{ends: map[*flow.Flow]float64{}}
	l.network = flow.New(&l.Clock)
	return l
}

func (l *lab) open(size int64, from *flow.Flow, delay time.Duration, links ...*flow.Link) *flow.Flow {
	f := &flow.Flow{Links: links, Into: &flow.Buffer{Size: size}, Delay: delay}
	if f.Done = func() { l.ends[f] = l.Now().Seconds() }; from != nil {
		f.From = from.Into
	}
	l.network.Open(f)
	return f
}

func (l *lab) run(until time.Duration) {
	for l.Step(until) {
	}
}

func TestWhatAFlowCannotUseGoesToTheOthers(t *testing.T) {
	l, shared := newLab(), flow.NewLink(100)
	narrow, short, long := l.open(100, nil, 0, shared, flow.NewLink(10)), l.open(90, nil, 0, shared), l.open(270, nil, 0, shared)
	l.run(time.Hour)
	assert.InDelta(t, 10, l.ends[narrow], 0.01)
	assert.InDelta(t, 2, l.ends[short], 0.01) // at 45 a second
	assert.InDelta(t, 4, l.ends[long], 0.01)  // and then at 90
}

func TestAReaderThatWaitsForItsSourceLeavesItsShareToOthers(t *testing.T) {
	l, shared := newLab(), flow.NewLink(100)
	reader, other := l.open(100, l.open(100, nil, 0, flow.NewLink(10)), 0, shared), l.open(450, nil, 0, shared)
	l.run(time.Hour)
	assert.InDelta(t, 10, l.ends[reader], 0.01)
	assert.InDelta(t, 5, l.ends[other], 0.01)
}

func TestAChainTakesOneDownloadAndADelayForEachHop(t *testing.T) {
	for _, delay := range []time.Duration{100 * time.Microsecond, 2 * time.Millisecond, 20 * time.Millisecond} {
		l := newLab()
		last := l.open(1e9, nil, 0, flow.NewLink(1e8))
		for range 500 {
			last = l.open(1e9, last, delay, flow.NewLink(1e8))
		}
		l.run(time.Hour)
		assert.InEpsilon(t, 10+500*delay.Seconds(), l.ends[last], 0.02, delay)
	}
}

func TestAReaderGoesInOrderThroughRangesThatArriveOutOfOrder(t *testing.T) {
	l, source := newLab(), &flow.Buffer{Size: 1000}
	fill := func(r schedule.Range, rate float64) *flow.Flow {
		f := &flow.Flow{Links: []*flow.Link{flow.NewLink(rate)}, Into: source, Range: r, Done: func() {}}
		l.network.Open(f)
		return f
	}
	front := fill(schedule.Range{End: 1000}, 100)
	fill(schedule.Range{Start: 400, End: 1000}, 600)
	l.network.SetEnd(front, 400)
	reader := l.open(1000, front, 0, flow.NewLink(300))
	l.run(3 * time.Second)
	assert.InDelta(t, 300, l.network.Offset(source), 25)
	assert.LessOrEqual(t, l.network.Reached(reader), l.network.Offset(source))
	l.run(time.Hour)
	assert.EqualValues(t, 400, l.network.Reached(front))
	assert.InDelta(t, 4+600/300, l.ends[reader], 0.05)
}

func TestARingIsNoticed(t *testing.T) {
	l := newLab()
	first := l.open(100, nil, 0, flow.NewLink(10))
	first.From = l.open(100, first, 0, flow.NewLink(10)).Into
	l.run(time.Second)
	assert.Positive(t, l.network.Cycles)
}

func TestNoFlowOutrunsItsLinksOrItsSource(t *testing.T) {
	for seed := range uint64(30) {
		random, l := rand.New(rand.NewPCG(seed, 0)), newLab()
		links, meters := make([]*flow.Link, 4), make([]flow.Meter, 4)
		for i := range links {
			links[i] = flow.NewLink(1e6 * float64(1+random.IntN(9)))
		}
		var flows []*flow.Flow
		for range 12 {
			l.At(time.Duration(random.IntN(2000))*time.Millisecond, func() {
				var from *flow.Flow
				if len(flows) > 0 && random.IntN(3) > 0 {
					from = flows[random.IntN(len(flows))]
				}
				a, b := random.IntN(2), 2+random.IntN(2)
				f := l.open(2e6, from, time.Duration(random.IntN(20))*time.Millisecond, links[a], links[b])
				f.Meters, flows = []*flow.Meter{&meters[a], &meters[b]}, append(flows, f)
			})
		}
		read, at := make([]int64, len(links)), time.Duration(0)
		for l.Step(time.Hour) {
			for i, link := range links {
				now := l.network.Read(&meters[i])
				require.LessOrEqual(t, float64(now-read[i]), link.Rate*(l.Now()-at).Seconds()+2, "seed %d", seed)
				read[i] = now
			}
			at = l.Now()
			for _, f := range flows {
				if f.From != nil {
					require.LessOrEqual(t, l.network.Offset(f.Into), l.network.Offset(f.From)+1, "seed %d", seed)
				}
			}
		}
		require.Len(t, l.ends, 12)
		assert.InDelta(t, 12*2e6, read[0]+read[1], 2)
	}
}
