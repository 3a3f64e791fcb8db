package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// leaderLosesUpstream drops, in mid-rollout, the packets between upstream and the node that asked first.
func (b *bench) leaderLosesUpstream(ctx context.Context) error {
	return b.repeated(ctx, b.repeat, eightNodes, func(l *lab) error {
		return l.strikeLeader(ctx, goal{AtMost: 3}, func() error {
			_, err := l.upHost.Ignore(netlab.Filter{From: l.hosts[leader]})
			return err
		})
	})
}

// leaderDiskFreezes freezes, in mid-rollout, the disk of the node that asked first.
func (b *bench) leaderDiskFreezes(ctx context.Context) error {
	return b.repeated(ctx, b.repeat, eightNodes, func(l *lab) error {
		if err := l.prepareMesh(nil, "--max-size", "90%"); err != nil {
			return err
		}
		disk, err := mesh.MountFreezableDisk(l.mesh.Peers[leader], 8*l.size)
		if err != nil {
			return err
		}
		var thaw func() error
		err = l.strikeLeader(ctx, goal{AtMost: 3}, func() (err error) {
			thaw, err = disk.Freeze()
			return err
		})
		if thaw != nil {
			err = errors.Join(err, thaw())
		}
		return errors.Join(err, disk.Unmount())
	})
}

// leaderBlobPortBlocked firewalls the node that asks first, before the rollout.
func (b *bench) leaderBlobPortBlocked(ctx context.Context) error {
	shape := eightNodes
	shape.upstreamRate = 2 * shape.nodeRate // it must send two copies at once, whatever the others do
	return b.repeated(ctx, b.repeat, shape, func(l *lab) error {
		calm, err := l.calm(ctx, l.allBut())
		if err != nil {
			return err
		}
		if err := l.hosts[leader].Block(l.mesh.Peers[leader].BlobPort()); err != nil {
			return err
		}
		others, err := l.rolloutBeside(ctx, leader, leaderLead, func(context.Context) {})
		if err != nil {
			return err
		}
		l.report.check("the others lose", others.seconds-calm.seconds, "s", goal{AtMost: 2})
		return l.checkMemory()
	})
}

// blobPortsBlocked has a node pull what the mesh holds while a firewall drops the blob port between all nodes.
func (b *bench) blobPortsBlocked(ctx context.Context) error {
	return b.repeated(ctx, b.repeat, layout{nodes: 6, size: mib}, func(l *lab) error {
		if err := l.startMesh(ctx, nil); err != nil {
			return err
		}
		kept, holders, err := l.keep(ctx, 6, l.size)
		if err != nil {
			return err
		}
		node := slices.IndexFunc(l.mesh.Peers, func(p *mesh.Peer) bool { return !slices.Contains(holders, p.Name) })
		for _, peer := range l.mesh.Peers {
			if err := peer.Host.Block(peer.BlobPort()); err != nil {
				return err
			}
		}
		blocked := time.Now()
		var lost []float64
		for _, what := range kept {
			without, err := l.rollout(ctx, []int{node}, direct, what)
			if err != nil {
				return err
			}
			with, err := l.rollout(ctx, []int{node}, l.throughMesh, what)
			if err != nil {
				return err
			}
			lost = append(lost, with.seconds-without.seconds)
		}
		l.report.check("the first pull loses", lost[0], "s", goal{AtMost: 2})
		l.report.check("the slowest of five later pulls loses", slices.Max(lost[1:]), "s", goal{AtMost: 0.1})
		err = awaitProblem(ctx, l.mesh.Peers[node], api.CodeBlobPortUnreachable)
		if err == nil {
			l.report.check("until status shows it", time.Since(blocked).Seconds(), "s", goal{AtMost: 15})
		}
		return err
	})
}

func awaitProblem(ctx context.Context, peer *mesh.Peer, code api.Code) error {
	return poll.Until(ctx, time.Minute, func(ctx context.Context) error {
		status, err := peer.API.Status(ctx)
		if err == nil && !slices.ContainsFunc(status.Problems, func(p api.Problem) bool { return p.Code == code }) {
			return fmt.Errorf("%s does not report %s", peer, code)
		}
		return err
	})
}
