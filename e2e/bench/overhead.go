package main

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
)

// miss measures what the mesh adds to the pull of a small image that nobody has.
func (b *bench) miss(ctx context.Context) error {
	const images = 31
	return b.repeated(ctx, b.repeat, layout{nodes: 8}, func(l *lab) error {
		if err := l.startMesh(ctx, nil); err != nil {
			return err
		}
		var added []float64
		for i := range images {
			what, err := l.push(ctx, 4096)
			if err != nil {
				return err
			}
			through, err := l.rollout(ctx, []int{i % l.nodes}, l.throughMesh, what)
			if err != nil {
				return err
			}
			time.Sleep(200 * time.Millisecond) // or making its replicas would slow the direct pull
			straight, err := l.rollout(ctx, []int{i % l.nodes}, direct, what)
			if err != nil {
				return err
			}
			added = append(added, (through.seconds-straight.seconds)*1000)
		}
		l.report.check("added to a direct pull", median(added), "ms", goal{AtMost: 50})
		return l.checkMemory()
	})
}

// localHit reads one blob from a peer that has it, and from docker-registry on the same host.
func (b *bench) localHit(ctx context.Context) error {
	return b.inLab(ctx, layout{}, func(l *lab) error {
		l.hosts = append(l.hosts, l.upHost)
		if err := l.startMesh(ctx, nil); err != nil {
			return err
		}
		what, err := l.push(ctx, 512*mib)
		if err != nil {
			return err
		}
		if err := l.pull(ctx, 0, l.throughMesh, what); err != nil {
			return err
		}
		for range 3 * b.repeat {
			registry, err := readRate(ctx, mesh.NewClient(l.upHost, l.upstream.Address, repository), what)
			if err != nil {
				return err
			}
			peer, err := readRate(ctx, l.mesh.Peers[0].Client(l.upstream.Address, repository), what)
			if err != nil {
				return err
			}
			l.report.note("docker-registry", registry, "MiB/s")
			l.report.note("kuik-mesh", peer, "MiB/s")
			l.report.check("kuik-mesh over docker-registry", peer/registry, "times", goal{AtLeast: 1})
		}
		return l.checkMemory()
	})
}

// readRate does not hash what it reads, or the client would be the bottleneck.
func readRate(ctx context.Context, client mesh.Client, what image) (float64, error) {
	started := time.Now()
	body, err := client.OpenBlob(ctx, what.largest)
	if err != nil {
		return 0, err
	}
	defer body.Close()
	read, err := drain(body)
	if err == nil && read != what.size {
		err = fmt.Errorf("read %d bytes of %d", read, what.size)
	}
	return float64(read) / mib / time.Since(started).Seconds(), err
}

// drain reads in large pieces, as runtimes do; io.Discard alone reads in small ones.
func drain(from io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{io.Discard}, from, make([]byte, mib))
}
