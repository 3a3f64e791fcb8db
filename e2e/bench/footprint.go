package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/poll"
)

// startOrigin adds an upstream that makes its layers up as it sends them, and starts a mesh that uses it.
func (l *lab) startOrigin(ctx context.Context, flags ...string) (*origin.Origin, error) {
	up, err := origin.Start(l.upHost)
	if err != nil {
		return nil, err
	}
	l.undo = append(l.undo, up.Close)
	return up, l.startMesh(ctx, nil, append(flags, "--insecure-registry", up.Address())...)
}

// memory has three peers pull one layer at once, so that one reads upstream, one relays and one ends the chain.
func (b *bench) memory(ctx context.Context) error {
	for _, size := range []int64{205, 2048} {
		err := b.inLab(ctx, layout{nodes: 3}, func(l *lab) error {
			up, err := l.startOrigin(ctx, "--max-size", "8GiB")
			if err != nil {
				return err
			}
			what := up.PushNew(repository, "large", size*mib)
			var pulls errgroup.Group
			for _, peer := range l.mesh.Peers {
				pulls.Go(func() error { return peer.Client(up.Address(), repository).Expect(ctx, what.Tag, what.Digest) })
			}
			if err := pulls.Wait(); err != nil {
				return err
			}
			if _, err := l.mesh.Peers[0].AwaitHolders(ctx, 5*time.Minute, what.Digest, l.nodes); err != nil {
				return err
			}
			return l.notePeakMemory(fmt.Sprintf("peak memory of a peer, layer of %d MiB", size), goal{AtMost: 64})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// idle fills five peers with images, restarts them, and watches them do nothing.
func (b *bench) idle(ctx context.Context) error {
	return b.inLab(ctx, layout{nodes: 5}, func(l *lab) error {
		// Replicas move to their final places one repair delay after the pulls, and that is not idling.
		up, err := l.startOrigin(ctx, "--repair-delay", "1s")
		if err != nil {
			return err
		}
		have := 0
		for _, images := range []int{1000, 10000} {
			if err := l.fill(ctx, up, have, images); err != nil {
				return err
			}
			have = images
			label := fmt.Sprintf("%d images, ", images)
			if err := l.watchIdle(ctx, label+"after the pulls, "); err != nil {
				return err
			}
			if err := l.restartEach(ctx, label); err != nil {
				return err
			}
			if err := l.watchIdle(ctx, label+"after a restart, "); err != nil {
				return err
			}
		}
		return nil
	})
}

// fill pulls the images numbered from first up to total, ten tags to a repository, and waits for their replicas.
func (l *lab) fill(ctx context.Context, up *origin.Origin, first, total int) error {
	pulls, pulling := errgroup.WithContext(ctx)
	pulls.SetLimit(8)
	for i := first; i < total && pulling.Err() == nil; i++ {
		if i%1000 == 0 {
			log.Printf("idle: pulling image %d of %d", i, total)
		}
		pulls.Go(func() error {
			what := up.PushNew(fmt.Sprint("team/app", i/10), fmt.Sprint("v", i%10), 4096)
			return l.mesh.Peers[i%l.nodes].Client(up.Address(), what.Repository).Expect(pulling, what.Tag, what.Digest)
		})
	}
	if err := pulls.Wait(); err != nil {
		return err
	}
	before := 0
	return poll.Until(ctx, 30*time.Minute, func(ctx context.Context) error {
		time.Sleep(10 * time.Second) // a listing of this size is a load of its own
		listed, err := l.mesh.Peers[0].API.Images(ctx)
		complete, replicas := 0, 0
		for _, image := range listed.Images {
			replicas += len(image.Holders)
			if len(image.Holders) >= image.Wanted {
				complete++
			}
		}
		if err == nil && (complete < total || replicas != before) {
			err = fmt.Errorf("%d of %d images have their replicas, which went from %d to %d", complete, total, before, replicas)
			log.Print("idle: ", err)
		}
		before = replicas
		return err
	})
}

func (l *lab) restartEach(ctx context.Context, label string) error {
	for _, peer := range l.mesh.Peers {
		peer.Kill()
		started := time.Now()
		if err := peer.Start(ctx); err != nil {
			return err
		}
		l.report.check(label+"ready after", time.Since(started).Seconds(), "s", goal{AtMost: 2})
		if err := mesh.AwaitMembers(ctx, time.Minute, l.mesh.Peers); err != nil {
			return err
		}
	}
	return nil
}

// spent is a peer's running totals.
type spent struct {
	cpu             time.Duration
	bytes, resident int64
}

func (l *lab) spent() ([]spent, error) {
	var all []spent
	for _, peer := range l.mesh.Peers {
		usage, err := peer.Process().Usage()
		if err != nil {
			return nil, err
		}
		traffic, err := peer.Host.Traffic()
		if err != nil {
			return nil, err
		}
		all = append(all, spent{usage.CPU, traffic.Sent + traffic.Received, usage.Resident})
	}
	return all, nil
}

// watchIdle takes one sample from each peer.
func (l *lab) watchIdle(ctx context.Context, label string) error {
	const settle, window = 5 * time.Second, 30 * time.Second
	time.Sleep(settle)
	before, err := l.spent()
	if err != nil {
		return err
	}
	select {
	case <-time.After(window):
	case <-ctx.Done():
		return ctx.Err()
	}
	after, err := l.spent()
	if err != nil {
		return err
	}
	for i, now := range after {
		l.report.check(label+"resident", float64(now.resident)/mib, "MiB", goal{AtMost: 150})
		l.report.check(label+"CPU", 100*float64(now.cpu-before[i].cpu)/float64(window), "% of a core", goal{AtMost: 2})
		l.report.check(label+"sent and received", float64(now.bytes-before[i].bytes)/1000/window.Seconds(), "KB/s", goal{AtMost: 10})
	}
	return nil
}
