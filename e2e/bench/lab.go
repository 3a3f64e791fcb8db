package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"

	"github.com/kuik-mesh/kuik-mesh/e2e/internal/mesh"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/netlab"
	"github.com/kuik-mesh/kuik-mesh/e2e/internal/tools"
)

// repository has all the images, so that they all have the same holders.
const repository = "bench/app"

// layout describes a lab. Rates are in Mbit/s, 0 for unshaped.
type layout struct {
	nodes, nodeRate, upstreamRate int
	// size is that of the images that are rolled out.
	size int64
	// containerd pulls on each node if set, else the benchmark's own lighter client.
	containerd bool
}

// lab is a network with a docker-registry upstream and some nodes, made anew for each run.
type lab struct {
	*bench
	layout
	dir      string
	network  *netlab.Network
	upHost   *netlab.Host
	upstream *tools.Registry
	hosts    []*netlab.Host
	runtimes []*tools.Containerd
	mesh     *mesh.Mesh
	images   int
	undo     []func()
}

// inLab makes a lab, runs work in it and removes it.
func (b *bench) inLab(ctx context.Context, shape layout, work func(*lab) error) (err error) {
	l := &lab{bench: b, layout: shape}
	parent := b.dir
	if shape.size > 0 {
		parent = "/dev/shm" // real nodes do not wait for each other's disk
	}
	l.dir, err = os.MkdirTemp(parent, "kuik-lab-")
	if err != nil {
		return err
	}
	defer func() {
		for _, undo := range slices.Backward(l.undo) {
			undo()
		}
		err = errors.Join(err, l.keepLogs())
		os.RemoveAll(l.dir)
	}()
	l.network, err = netlab.New()
	if err != nil {
		return err
	}
	l.undo = append(l.undo, l.network.Close)
	l.upHost, err = l.network.Add(shape.upstreamRate)
	if err != nil {
		return err
	}
	l.hosts, err = l.network.AddMany(shape.nodes, shape.nodeRate)
	if err != nil {
		return err
	}
	l.upstream, err = l.startRegistry(ctx, l.upHost, "upstream")
	if err != nil {
		return err
	}
	if shape.containerd {
		for i, host := range l.hosts {
			daemon, err := tools.StartContainerd(ctx, host, filepath.Join(l.dir, fmt.Sprint("containerd", i)), b.tools)
			if err != nil {
				return err
			}
			l.runtimes, l.undo = append(l.runtimes, daemon), append(l.undo, daemon.Kill)
		}
	}
	return work(l)
}

func (l *lab) keepLogs() error {
	if l.logs == "" || l.mesh == nil {
		return nil
	}
	directory := filepath.Join(l.logs, l.report.section+"-"+time.Now().Format("150405"))
	err := os.MkdirAll(directory, 0o755)
	for _, peer := range l.mesh.Peers {
		err = errors.Join(err, os.WriteFile(filepath.Join(directory, peer.Name+".log"), []byte(peer.Log()), 0o644))
	}
	return err
}

// repeated runs work in a new lab for each of the runs.
func (b *bench) repeated(ctx context.Context, runs int, shape layout, work func(*lab) error) error {
	for range runs {
		if err := b.inLab(ctx, shape, work); err != nil {
			return err
		}
	}
	return nil
}

func (l *lab) startRegistry(ctx context.Context, host *netlab.Host, name string, settings ...string) (*tools.Registry, error) {
	registry, err := tools.StartRegistry(ctx, host, filepath.Join(l.dir, name), settings...)
	if err == nil {
		l.undo = append(l.undo, registry.Kill)
	}
	return registry, err
}

// startMesh starts a peer on each node.
func (l *lab) startMesh(ctx context.Context, zones []string, flags ...string) error {
	if err := l.prepareMesh(zones, flags...); err != nil {
		return err
	}
	return l.mesh.Start(ctx)
}

func (l *lab) prepareMesh(zones []string, flags ...string) (err error) {
	l.mesh, err = mesh.New(mesh.Config{
		Binary: l.peer, Dir: l.dir, Hosts: l.hosts, Zones: zones, PlainHTTP: []string{l.upstream.Address}, Flags: flags,
	})
	if err != nil {
		return err
	}
	l.undo = append(l.undo, l.mesh.Close)
	return nil
}

// image is a tag of the repository.
type image struct {
	tag     string
	digest  digest.Digest
	largest digest.Digest
	size    int64
}

func dominantLayer(size int64) []int64 {
	return []int64{size * 12 / 20, size * 5 / 20, size * 2 / 20, size / 20}
}
func smallLayers(size int64) []int64 { return slices.Repeat([]int64{size / 50}, 50) }

// push puts a new image of random bytes upstream. The first layer is to be the largest.
func (l *lab) push(ctx context.Context, layers ...int64) (image, error) {
	l.images++
	pushed := image{tag: fmt.Sprint("v", l.images)}
	content, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON),
		&v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}})
	if err != nil {
		return pushed, err
	}
	noise := rand.NewChaCha8([32]byte{byte(l.images), byte(l.images >> 8)})
	for i, size := range layers {
		data := make([]byte, size)
		_, _ = noise.Read(data) // never fails
		content, err = mutate.AppendLayers(content, static.NewLayer(data, types.OCIUncompressedLayer))
		if err != nil {
			return pushed, err
		}
		pushed.size += size
		if i == 0 {
			pushed.largest = digest.FromBytes(data)
		}
	}
	hash, err := content.Digest()
	if err != nil {
		return pushed, err
	}
	pushed.digest = digest.Digest(hash.String())
	tag, err := name.NewTag(l.upstream.Address+"/"+repository+":"+pushed.tag, name.Insecure)
	if err != nil {
		return pushed, err
	}
	transport := &http.Transport{DialContext: l.upHost.DialContext}
	defer transport.CloseIdleConnections()
	return pushed, remote.Write(tag, content, remote.WithTransport(transport), remote.WithContext(ctx))
}

// route says where a node's client turns: the address of a cache, or "" for upstream itself.
type route func(node int) string

func direct(int) string { return "" }

func (l *lab) throughMesh(node int) string { return l.mesh.Peers[node].Endpoint }

// pull pulls an image on one node.
func (l *lab) pull(ctx context.Context, node int, via route, what image) error {
	cache := via(node)
	if l.containerd {
		words := []string{"content", "fetch", "--plain-http"}
		if cache != "" {
			hosts, err := l.runtimes[node].Mirror(l.upstream.Address, "http://"+l.upstream.Address, "http://"+cache)
			if err != nil {
				return err
			}
			words = append(words, "--hosts-dir", hosts)
		}
		_, err := l.runtimes[node].Ctr(ctx, "k8s.io", append(words, l.upstream.Address+"/"+repository+":"+what.tag)...)
		return err
	}
	client := mesh.NewClient(l.hosts[node], l.upstream.Address, repository)
	if cache != "" {
		client = l.mesh.Peers[node].Client(l.upstream.Address, repository)
	}
	return client.Expect(ctx, what.tag, what.digest)
}

// rollout is what it took for some nodes to pull at once.
type rollout struct {
	seconds       float64 // until the last had the image
	upstreamBytes float64 // on the wire
	busy          float64 // percent of all the machine's cores
}

func (l *lab) rollout(ctx context.Context, nodes []int, via route, what image) (rollout, error) {
	before, err := l.upHost.Traffic()
	if err != nil {
		return rollout{}, err
	}
	spent, started := l.labCPU(), time.Now()
	var pulls errgroup.Group
	for _, node := range nodes {
		pulls.Go(func() error { return l.pull(ctx, node, via, what) })
	}
	if err := pulls.Wait(); err != nil {
		return rollout{}, err
	}
	took := time.Since(started)
	busy := 100 * (l.labCPU() - spent).Seconds() / took.Seconds() / float64(runtime.NumCPU())
	after, err := l.upHost.Traffic()
	return rollout{took.Seconds(), float64(after.Sent - before.Sent), busy}, err
}

// cold pushes a new image and has the nodes pull it.
func (l *lab) cold(ctx context.Context, nodes []int, via route, layers []int64) (rollout, error) {
	what, err := l.push(ctx, layers...)
	if err != nil {
		return rollout{}, err
	}
	return l.rollout(ctx, nodes, via, what)
}

// warm has one node pull a new image, and then measures all the others.
func (l *lab) warm(ctx context.Context, via route, layers []int64) (rollout, error) {
	const first = 0
	what, err := l.push(ctx, layers...)
	if err != nil {
		return rollout{}, err
	}
	// That pull is not measured, so it need not wait for upstream's link.
	err = errors.Join(l.network.Shape(l.upHost, l.nodeRate), l.pull(ctx, first, via, what), l.network.Shape(l.upHost, l.upstreamRate))
	if err != nil {
		return rollout{}, err
	}
	time.Sleep(2 * time.Second) // for a cache to announce what it has
	return l.rollout(ctx, l.allBut(first), via, what)
}

func (l *lab) allBut(nodes ...int) []int {
	var rest []int
	for node := range l.nodes {
		if !slices.Contains(nodes, node) {
			rest = append(rest, node)
		}
	}
	return rest
}

// notePeakMemory reports the largest resident size that any running peer has reached.
func (l *lab) notePeakMemory(name string, g goal) error {
	var peak int64
	for _, peer := range l.mesh.Peers {
		if !peer.Running() {
			continue
		}
		usage, err := peer.Process().Usage()
		if err != nil {
			return err
		}
		peak = max(peak, usage.PeakResident)
	}
	l.report.check(name, float64(peak)/mib, "MiB", g)
	return nil
}

func (l *lab) checkMemory() error { return l.notePeakMemory("peak memory of a peer", goal{AtMost: 64}) }
