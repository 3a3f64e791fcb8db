package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	v1 "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
)

// connectionRate is what upstream sends on each connection, in bytes a second.
const connectionRate = 6 * mib

func (l *lab) originClient(up *origin.Origin, node int) mesh.Client {
	return l.mesh.Peers[node].Client(up.Address(), repository)
}

func timed(work func() error) (seconds float64, err error) {
	started := time.Now()
	err = work()
	return time.Since(started).Seconds(), err
}

// together calls work count times at once, and returns the seconds until the last call has ended.
func together(count int, work func(i int) error) (seconds float64, err error) {
	return timed(func() error {
		var calls errgroup.Group
		for i := range count {
			calls.Go(func() error { return work(i) })
		}
		return calls.Wait()
	})
}

// pullFromOrigin has all nodes pull a new image, the first half of them lag after the others.
func (l *lab) pullFromOrigin(ctx context.Context, up *origin.Origin, lag time.Duration, layers ...int64) (seconds, copies float64, err error) {
	what := up.PushNew(repository, "latest", layers...)
	up.ResetCounts()
	seconds, err = together(l.nodes, func(node int) error {
		if node < l.nodes/2 {
			time.Sleep(lag)
		}
		return l.originClient(up, node).Expect(ctx, what.Tag, what.Digest)
	})
	time.Sleep(2 * time.Second) // what the peers fetch to complete their replicas counts too
	return seconds, float64(up.Counts().BlobBytes) / float64(what.Size), err
}

// beginPull resolves an image and reads its manifests.
func beginPull(ctx context.Context, client mesh.Client, what origin.Image) error {
	top, err := client.Resolve(ctx, what.Tag)
	if err != nil {
		return err
	}
	if _, err := client.Manifest(ctx, top); err != nil {
		return err
	}
	_, err = client.Manifest(ctx, what.Manifests[0].Digest)
	return err
}

// checkRange reads a range of a blob, and fails unless the right bytes come.
func checkRange(ctx context.Context, client mesh.Client, blob testregistry.Blob, offset, length int64) error {
	byteRange := fmt.Sprintf("bytes=%d-%d", offset, offset+length-1)
	response, err := client.Open(ctx, http.MethodGet, "blobs/"+blob.Digest.String(), http.Header{"Range": {byteRange}})
	if err != nil {
		return err
	}
	defer response.Body.Close()
	algorithm := blob.Digest.Algorithm()
	got, err := algorithm.FromReader(response.Body)
	if err != nil {
		return err
	}
	want, err := algorithm.FromReader(io.LimitReader(blob.Reader(offset), length))
	if err == nil && got != want {
		return fmt.Errorf("%s of %s are wrong", byteRange, blob.Digest)
	}
	return err
}

// bigLayer rolls one layer out from a registry that limits each connection, as object stores do.
func (b *bench) bigLayer(ctx context.Context) error {
	return b.repeated(ctx, b.repeat, layout{nodes: 4, size: 128 * mib}, func(l *lab) error {
		up, err := l.startOrigin(ctx, "--replicas", "1")
		if err != nil {
			return err
		}
		up.SetRate(connectionRate)
		seconds, copies, err := l.pullFromOrigin(ctx, up, 0, l.size)
		if err != nil {
			return err
		}
		l.report.check("speed over that of one connection", float64(l.size)/connectionRate/seconds, "times", goal{AtLeast: 5})
		l.report.check("from upstream", copies, "copies", goal{AtMost: 1.05})
		l.report.note("most requests at once", float64(up.Counts().PeakBlobGets), "connections")
		return l.checkMemory()
	})
}

// parallelRanges has each node ask for all ranges of a cold layer at once, as SOCI and containerd 2.1 do.
func (b *bench) parallelRanges(ctx context.Context) error {
	const ranges, rangeSize = 12, 8 * mib
	return b.repeated(ctx, b.repeat, layout{nodes: 4, size: ranges * rangeSize}, func(l *lab) error {
		up, err := l.startOrigin(ctx, "--replicas", "1")
		if err != nil {
			return err
		}
		up.SetRate(connectionRate)
		what := up.PushNew(repository, "latest", l.size)
		seconds, err := together(l.nodes, func(node int) error {
			client := l.originClient(up, node)
			if err := beginPull(ctx, client, what); err != nil {
				return err
			}
			_, err := together(ranges, func(i int) error { return checkRange(ctx, client, what.Largest, int64(i)*rangeSize, rangeSize) })
			return err
		})
		if err != nil {
			return err
		}
		l.report.note("until all have all ranges", seconds, "s")
		l.report.check("from upstream", float64(up.Counts().BlobBytes)/float64(l.size), "copies", goal{AtMost: 1.1})
		return l.notePeakMemory("peak memory of a peer", goal{AtMost: 128})
	})
}

// coldTail reads the end of a layer that another node has just begun to download, as a lazy snapshotter does.
func (b *bench) coldTail(ctx context.Context) error {
	const tail = 1024
	return b.repeated(ctx, b.repeat, layout{nodes: 4, size: 96 * mib}, func(l *lab) error {
		up, err := l.startOrigin(ctx, "--replicas", "1")
		if err != nil {
			return err
		}
		up.SetRate(mib / 2)
		what := up.PushNew(repository, "latest", l.size)
		first, second := l.originClient(up, 0), l.originClient(up, 1)
		for _, client := range []mesh.Client{first, second} {
			if err := beginPull(ctx, client, what); err != nil {
				return err
			}
		}
		if err := checkRange(ctx, first, what.Largest, 0, 2); err != nil {
			return err
		}
		seconds, err := timed(func() error { return checkRange(ctx, second, what.Largest, l.size-tail, tail) })
		if err != nil {
			return err
		}
		l.report.check("the last KiB", seconds, "s", goal{AtMost: 2})
		return l.checkMemory()
	})
}

// oversize rolls out images that are larger than each node's cache.
func (b *bench) oversize(ctx context.Context) error {
	return b.repeated(ctx, b.repeat, layout{nodes: 8, size: 40 * mib}, func(l *lab) error {
		up, err := l.startOrigin(ctx, "--max-size", "32MiB")
		if err != nil {
			return err
		}
		up.SetRate(connectionRate)
		for _, layers := range [][]int64{{8 * mib, 8 * mib, 8 * mib, 8 * mib, 8 * mib}, {l.size}} {
			_, copies, err := l.pullFromOrigin(ctx, up, 0, layers...)
			if err != nil {
				return err
			}
			l.report.check(fmt.Sprintf("from upstream, in layers of %d MiB", layers[0]/mib), copies, "copies", goal{AtMost: 1.1})
		}
		return l.notePeakMemory("peak memory of a peer", goal{AtMost: 128})
	})
}

// lowDisk rolls an image out while half of the nodes have less free space than --min-free.
func (b *bench) lowDisk(ctx context.Context) error {
	return b.repeated(ctx, b.repeat, layout{nodes: 6, size: 12 * mib}, func(l *lab) error {
		up, err := l.startOrigin(ctx)
		if err != nil {
			return err
		}
		for _, peer := range l.mesh.Peers[:l.nodes/2] {
			if err := stopPeer(peer); err != nil {
				return err
			}
			peer.Flags = append(peer.Flags, "--min-free", "10000GiB")
		}
		if err := l.mesh.Start(ctx); err != nil {
			return err
		}
		up.SetRate(connectionRate)
		for _, lag := range []time.Duration{0, 300 * time.Millisecond} {
			_, copies, err := l.pullFromOrigin(ctx, up, lag, l.size)
			if err != nil {
				return err
			}
			l.report.check(fmt.Sprintf("from upstream, when they ask %s later", lag), copies, "copies", goal{AtMost: 1.1})
		}
		return l.notePeakMemory("peak memory of a peer", goal{AtMost: 128})
	})
}

// manifestMemory has 200 callers resolve and read manifests that are close to the largest allowed.
func (b *bench) manifestMemory(ctx context.Context) error {
	const callers = 200
	for _, manifests := range []int{1, 50} {
		err := b.repeated(ctx, b.repeat, layout{nodes: 1}, func(l *lab) error {
			up, err := l.startOrigin(ctx)
			if err != nil {
				return err
			}
			for i := range manifests {
				up.Push(repository, fmt.Sprint("v", i), withLargeManifest(i))
			}
			_, err = together(callers, func(i int) error { return readManifest(ctx, l.originClient(up, 0), fmt.Sprint("v", i%manifests)) })
			if err != nil {
				return err
			}
			return l.notePeakMemory(fmt.Sprintf("peak memory of the peer, %d different", manifests), goal{AtMost: 128})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// withLargeManifest returns an image whose manifest has 3.8 MiB.
func withLargeManifest(seed int) *testregistry.Image {
	config := testregistry.NewBlob(v1.MediaTypeImageConfig, []byte(`{"os":"linux","architecture":"amd64"}`))
	var body bytes.Buffer
	fmt.Fprintf(&body, `{"schemaVersion":2,"config":{"digest":%q,"size":%d},"annotations":{"seed-%d":"%s"}}`,
		config.Digest, config.Size, seed, strings.Repeat("x", 3900<<10))
	return testregistry.ImageOf([]testregistry.Blob{testregistry.NewBlob(v1.MediaTypeImageManifest, body.Bytes())}, config)
}

func readManifest(ctx context.Context, client mesh.Client, tag string) error {
	d, err := client.Resolve(ctx, tag)
	if err != nil {
		return err
	}
	response, err := client.Open(ctx, http.MethodGet, "manifests/"+d.String(), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	got, err := d.Algorithm().FromReader(response.Body)
	if err == nil && got != d {
		return fmt.Errorf("manifest %s has the wrong bytes", d)
	}
	return err
}
