package main

import (
	"context"
	"errors"
	"path/filepath"
	"syscall"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
)

// slowHolders has a node with a fast link pull images whose three holders have slow ones, with upstream and without.
func (b *bench) slowHolders(ctx context.Context) error {
	const holders, puller, slowRate, fastRate = 3, 3, 40, 200
	// The links are shaped once the images are in place.
	return b.repeated(ctx, b.repeat, layout{nodes: holders + 1, size: 48 * mib}, func(l *lab) error {
		if err := l.startMesh(ctx, nil); err != nil {
			return err
		}
		if err := stopPeer(l.mesh.Peers[puller]); err != nil { // or it would be given replicas
			return err
		}
		kept, _, err := l.keep(ctx, 2, l.size)
		if err != nil {
			return err
		}
		err = errors.Join(l.network.Shape(l.upHost, fastRate), l.network.Shape(l.hosts[puller], fastRate))
		for _, host := range l.hosts[:holders] {
			err = errors.Join(err, l.network.Shape(host, slowRate))
		}
		if err != nil {
			return err
		}
		straight, err := l.rollout(ctx, []int{puller}, direct, kept[0])
		if err != nil {
			return err
		}
		if err := l.mesh.Start(ctx); err != nil {
			return err
		}
		online, err := l.rollout(ctx, []int{puller}, l.throughMesh, kept[0])
		if err != nil {
			return err
		}
		l.report.note("direct", straight.seconds, "s")
		l.report.note("with upstream", online.seconds, "s")
		l.report.check("with upstream, past 1.1 times direct", online.seconds-1.1*straight.seconds, "s", goal{AtMost: 1})

		l.upstream.Kill()
		offline, err := l.rollout(ctx, []int{puller}, l.throughMesh, kept[1])
		if err != nil {
			return err
		}
		limit := float64(l.size) * 8 / (holders * slowRate * 1e6)
		l.report.note("without upstream", offline.seconds, "s")
		l.report.check("without upstream, over what the holders' links allow", offline.seconds/limit, "times", goal{AtMost: 1.3})
		return l.checkMemory()
	})
}

// peerToPeer times one large layer between two peers on unshaped links and the real disk, beside a plain download.
func (b *bench) peerToPeer(ctx context.Context) error {
	const size, holder, puller = 2048 * mib, 0, 1
	return b.repeated(ctx, b.repeat, layout{nodes: 2}, func(l *lab) error {
		up, err := l.startOrigin(ctx, "--replicas", "1", "--max-size", "8GiB")
		if err != nil {
			return err
		}
		if err := stopPeer(l.mesh.Peers[puller]); err != nil { // or it might be given the replica
			return err
		}
		what := up.PushNew(repository, "large", size)
		if err := l.originClient(up, holder).Expect(ctx, what.Tag, what.Digest); err != nil {
			return err
		}
		if _, err := l.mesh.Peers[holder].AwaitHolders(ctx, time.Minute, what.Digest, 1); err != nil {
			return err
		}
		_, plain, err := plainCopy(ctx, l.mesh.Peers[holder].BlobFile(what.Layers[0]), filepath.Join(l.dir, "copy"))
		if err != nil {
			return err
		}
		if err := l.mesh.Start(ctx); err != nil {
			return err
		}
		up.ResetCounts()
		client := l.originClient(up, puller)
		if err := beginPull(ctx, client, what); err != nil {
			return err
		}
		// The client does not hash, since the plain download hashes only once too.
		rate, err := readRate(ctx, client, image{largest: what.Layers[0], size: size})
		if err != nil {
			return err
		}
		seconds := size / mib / rate
		l.report.note("an HTTPS download, hashed and saved", plain.Seconds(), "s")
		l.report.note("from peer to peer to the client", seconds, "s")
		l.report.check("over the plain download", seconds/plain.Seconds(), "times", goal{AtMost: 1.15})
		l.report.check("from upstream", float64(up.Counts().BlobBytes)/size, "copies", goal{AtMost: 0.1})
		return l.checkMemory()
	})
}

// delayed measures a cold and a warm rollout where every round trip between two hosts takes roundTrip.
func (b *bench) delayed(ctx context.Context, roundTrip time.Duration) error {
	layers := dominantLayer(eightNodes.size)
	return b.repeated(ctx, b.repeat, eightNodes, func(l *lab) error {
		for _, host := range append([]*netlab.Host{l.upHost}, l.hosts...) {
			stop, err := l.network.Delay(host, roundTrip/2)
			if err != nil {
				return err
			}
			l.undo = append(l.undo, stop)
		}
		limit, err := l.measureLimits(ctx, layers)
		if err != nil {
			return err
		}
		if err := l.startMesh(ctx, nil, "--replicas", "1"); err != nil {
			return err
		}
		cold, warm, err := l.coldAndWarm(ctx, "kuik-mesh", l.throughMesh, layers, limit, goal{AtMost: 1.05})
		if err != nil {
			return err
		}
		l.report.check("kuik-mesh, cold, over the limit", cold.seconds/limit.cold, "times", goal{AtMost: 1.2})
		l.report.check("kuik-mesh, warm, over the limit", warm.seconds/limit.warm, "times", goal{AtMost: 1.2})
		l.report.note("kuik-mesh, warm, the machine's cores", warm.busy, "% busy")
		return l.checkMemory()
	})
}

// stopPeer lets a peer tell the others that it leaves.
func stopPeer(peer *mesh.Peer) error {
	if err := peer.Process().Signal(syscall.SIGTERM); err != nil {
		return err
	}
	return peer.Process().Wait(time.Minute)
}
