package main

import (
	"context"
)

// The links are slow enough for two cores to drive all of them at once.
var (
	eightNodes     = layout{nodes: 8, nodeRate: 40, upstreamRate: 20, size: 32 * mib}
	thirtyTwoNodes = layout{nodes: 32, nodeRate: 12, upstreamRate: 6, size: 24 * mib}
	// fastNodes have about the fastest links that leave the cores idle for some of the time.
	fastNodes = layout{nodes: 8, nodeRate: 240, upstreamRate: 120, size: 128 * mib}
)

// limits are one node's direct downloads, which no cache can beat.
type limits struct {
	cold, warm float64 // seconds over upstream's link, and over a node's
	copyBytes  float64 // one copy on the wire
}

// rollout measures all the nodes wanting an image that nobody has (cold), and that one of them has (warm).
func (b *bench) rollout(ctx context.Context, shape layout, split func(size int64) []int64) error {
	// Two cores cannot run 32 containerds as well.
	shape.containerd = shape.nodes == eightNodes.nodes
	layers := split(shape.size)
	limit, err := b.limits(ctx, shape, layers)
	if err != nil {
		return err
	}
	coldGoal, warmGoal := goal{AtMost: 1.15}, goal{AtMost: 1.25}
	if shape == thirtyTwoNodes {
		coldGoal, warmGoal = goal{AtMost: 1.3}, goal{AtMost: 1.3}
	}
	err = b.repeated(ctx, b.repeat, shape, func(l *lab) error {
		// With one replica, the warm image has exactly one holder: the node that pulled it.
		if err := l.startMesh(ctx, nil, "--replicas", "1"); err != nil {
			return err
		}
		cold, warm, err := l.coldAndWarm(ctx, "kuik-mesh", l.throughMesh, layers, limit, goal{AtMost: 1.05})
		if err != nil {
			return err
		}
		l.report.check("kuik-mesh, cold, over the limit", cold.seconds/limit.cold, "times", coldGoal)
		l.report.check("kuik-mesh, warm, over the limit", warm.seconds/limit.warm, "times", warmGoal)
		l.report.note("kuik-mesh, cold, the machine's cores", cold.busy, "% busy")
		l.report.note("kuik-mesh, warm, the machine's cores", warm.busy, "% busy")
		return l.checkMemory()
	})
	if err != nil || !shape.containerd || b.rivalRepeat == 0 {
		return err
	}
	return b.rivals(ctx, shape, layers, limit)
}

func (b *bench) limits(ctx context.Context, shape layout, layers []int64) (limit limits, err error) {
	shape.nodes = 1
	// One run is enough: the link alone decides.
	err = b.inLab(ctx, shape, func(l *lab) error {
		limit, err = l.measureLimits(ctx, layers)
		return err
	})
	return limit, err
}

func (l *lab) measureLimits(ctx context.Context, layers []int64) (limits, error) {
	cold, err := l.cold(ctx, []int{0}, direct, layers)
	if err != nil {
		return limits{}, err
	}
	if err := l.network.Shape(l.upHost, l.nodeRate); err != nil {
		return limits{}, err
	}
	warm, err := l.cold(ctx, []int{0}, direct, layers)
	if err != nil {
		return limits{}, err
	}
	l.report.note("the limit, cold", cold.seconds, "s")
	l.report.note("the limit, warm", warm.seconds, "s")
	return limits{cold.seconds, warm.seconds, cold.upstreamBytes}, l.network.Shape(l.upHost, l.upstreamRate)
}

func (l *lab) coldAndWarm(
	ctx context.Context, who string, via route, layers []int64, limit limits, copies goal,
) (cold, warm rollout, err error) {
	cold, err = l.cold(ctx, l.allBut(), via, layers)
	if err != nil {
		return cold, warm, err
	}
	l.report.note(who+", cold", cold.seconds, "s")
	l.report.check(who+", cold, from upstream", cold.upstreamBytes/limit.copyBytes, "copies", copies)
	warm, err = l.warm(ctx, via, layers)
	if err != nil {
		return cold, warm, err
	}
	l.report.note(who+", warm", warm.seconds, "s")
	l.report.note(who+", warm, from upstream", warm.upstreamBytes/limit.copyBytes, "copies")
	return cold, warm, nil
}
