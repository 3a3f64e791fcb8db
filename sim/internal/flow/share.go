package flow

import "math"

// sharing is the scratch space of a plan.
type sharing struct {
	now, horizon float64
	limits       limits
	links        []*Link
	stack        []*Flow
}

// share sets every flow's rate by progressive filling: all rates rise together, and each stops rising when
// one of its links is full or its source cannot supply more. It returns false if flows read from each other in a cycle.
func (s *sharing) share(flows []*Flow, plan uint64, now, horizon float64) bool {
	s.now = now
	s.horizon = horizon
	s.links = s.links[:0]
	s.limits = s.limits[:0]
	for _, f := range flows {
		if parent := f.parent; parent != nil {
			f.sibling = parent.readers
			parent.readers = f
		} else if supply := s.supply(f); !math.IsInf(supply, 1) {
			s.limits.push(limit{rate: supply, flow: f})
		}
		for _, l := range f.Links {
			if l.plan != plan {
				l.plan = plan
				l.left = l.Rate
				l.flows = l.flows[:0]
				s.links = append(s.links, l)
			}
			l.flows = append(l.flows, f)
			l.waiting = len(l.flows)
		}
	}
	for _, l := range s.links {
		s.limits.push(limit{rate: l.fairShare(), link: l})
	}
	for unsettled := len(flows); unsettled > 0 && len(s.limits) > 0; {
		switch next := s.limits.pop(); {
		case next.flow != nil:
			unsettled -= s.settle(next.flow, next.rate)
		case next.link.waiting == 0:
		case next.link.fairShare() > next.rate*(1+1e-9):
			// Flows that are limited elsewhere have left more of this link for the others.
			s.limits.push(limit{rate: next.link.fairShare(), link: next.link})
		default:
			for _, f := range next.link.flows {
				unsettled -= s.settle(f, next.rate)
			}
		}
	}
	return s.limitBySource(flows) == len(flows)
}

func (l *Link) fairShare() float64 { return max(l.left, 0) / float64(l.waiting) }

// settle fixes a flow's rate, and the rates of the readers that it limits. It returns how many it fixed.
func (s *sharing) settle(first *Flow, level float64) (settled int) {
	if first.settled {
		return 0
	}
	first.settled = true
	first.rate = level
	for s.stack = append(s.stack, first); len(s.stack) > 0; settled++ {
		f := s.pop()
		for _, l := range f.Links {
			l.left -= f.rate
			l.waiting--
		}
		for reader := f.readers; reader != nil; reader = reader.sibling {
			if reader.settled {
				continue
			}
			if supply := s.supply(reader); supply <= level {
				reader.settled = true
				reader.rate = supply
				s.stack = append(s.stack, reader)
			} else {
				s.limits.push(limit{rate: supply, flow: reader})
			}
		}
	}
	return settled
}

// limitBySource walks down each chain and slows the flows that were settled before their source.
// It returns how many flows it reached, which excludes those in a cycle.
func (s *sharing) limitBySource(flows []*Flow) (reached int) {
	for _, root := range flows {
		if root.parent != nil {
			continue
		}
		for s.stack = append(s.stack, root); len(s.stack) > 0; reached++ {
			f := s.pop()
			f.rate = min(f.rate, s.supply(f))
			for reader := f.readers; reader != nil; reader = reader.sibling {
				s.stack = append(s.stack, reader)
			}
		}
	}
	return reached
}

func (s *sharing) pop() *Flow {
	f := s.stack[len(s.stack)-1]
	s.stack = s.stack[:len(s.stack)-1]
	return f
}

// supply is the highest rate at which a flow stays its delay behind its source, given the source's rate.
func (s *sharing) supply(f *Flow) float64 {
	if f.From == nil {
		return math.Inf(1)
	}
	delay := f.Delay.Seconds()
	available := f.available
	// fullIn is when the source has the flow's last byte.
	fullIn := math.Inf(1)
	switch parent := f.parent; {
	case available >= float64(f.Range.End):
		fullIn = f.From.filledAt - s.now
	case parent != nil:
		available = max(available, min(parent.offset+parent.rate*s.horizon, float64(parent.Range.End)))
		if parent.Range.End >= f.Range.End {
			fullIn = parent.secondsTo(f.Range.End)
		}
	}
	switch {
	case fullIn+delay <= 0:
		return math.Inf(1)
	case fullIn <= s.horizon:
		return f.remaining() / (fullIn + delay)
	default:
		return (available - f.offset) / (s.horizon + delay)
	}
}

// limit is the rate at which a link fills up, or a flow runs out of bytes to read.
type limit struct {
	rate float64
	link *Link
	flow *Flow
}

// limits is a heap, lowest first. container/heap would allocate for each entry, in the simulator's hottest loop.
type limits []limit

func (h *limits) push(l limit) {
	*h = append(*h, l)
	for all, i := *h, len(*h)-1; i > 0 && all[i].rate < all[(i-1)/2].rate; i = (i - 1) / 2 {
		all[i], all[(i-1)/2] = all[(i-1)/2], all[i]
	}
}

func (h *limits) pop() limit {
	all := *h
	last := len(*h) - 1
	lowest := all[0]
	all[0] = all[last]
	*h = all[:last]
	for i := 0; 2*i+1 < last; {
		child := 2*i + 1
		if child+1 < last && all[child+1].rate < all[child].rate {
			child++
		}
		if all[i].rate <= all[child].rate {
			break
		}
		all[i], all[child] = all[child], all[i]
		i = child
	}
	return lowest
}
