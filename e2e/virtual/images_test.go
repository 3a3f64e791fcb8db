//go:build e2e && !race

package virtual

import (
	"context"
	"fmt"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/internal/testregistry"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	// pullTimeout is the kubelet's default for a request to its runtime.
	pullTimeout = 2 * time.Minute
	// The larger layer is passed along a chain and the smaller down a tree. Both are large enough to be announced in the DHT.
	largeLayer = 160 << 10
	smallLayer = 24 << 10
)

// image is one that upstream has.
type image struct {
	repository, tag string
	content         *testregistry.Image
}

func (i *image) String() string { return i.repository + ":" + i.tag }

// push puts a new version of a repository upstream.
func (c *cluster) push(repository string) *image {
	c.pushes++
	pushed := &image{repository: repository, tag: fmt.Sprintf("v%d", c.pushes)}
	spec := testregistry.Spec{Seed: c.pushes, Layers: []int64{largeLayer, smallLayer}}
	pushed.content = c.upstream.Push(repository, pushed.tag, testregistry.NewImage(spec))
	c.images = append(c.images, pushed)
	c.pushedBytes += pushed.content.Size
	return pushed
}

// client talks to the first running peer, as the controller does.
func (c *cluster) client() *api.Client {
	return api.NewClient(statusAddress, c.ring).WithTransport(c.running()[0].loopback.Transport)
}

// evict removes an image from the mesh, and from those that the cluster is expected to keep.
func (c *cluster) evict(i *image) {
	_, err := c.client().Evict(c.t.Context(), api.EvictRequest{Image: fmt.Sprintf("%s/%s", c.upstream.Address(), i)})
	assert.NoError(c.t, err, "evicting %s among %d peers", i, c.size)
	c.images = slices.DeleteFunc(c.images, func(other *image) bool { return other == i })
}

// pin makes an image the only pin of its repository's namespace.
func (c *cluster) pin(i *image) {
	pin := api.Pin{Image: fmt.Sprintf("%s/%s@%s", c.upstream.Address(), i, i.content.Digest)}
	_, err := c.client().SetPins(c.t.Context(), api.PinSet{Owner: "namespace/" + path.Dir(i.repository), Pins: []api.Pin{pin}})
	assert.NoError(c.t, err, "pinning %s among %d peers", i, c.size)
}

// pull starts a pull on each machine, at the same moment. A pull is not retried.
func (c *cluster) pull(machines []*machine, i *image) {
	for _, m := range machines {
		client := &testregistry.Client{Address: pullAddress, Repository: c.upstream.Prefix() + "/" + i.repository, HTTP: m.loopback}
		c.pulls.start(func() error {
			ctx, cancel := context.WithTimeout(c.t.Context(), pullTimeout)
			defer cancel()
			got, err := client.Pull(ctx, i.tag)
			if err != nil {
				return fmt.Errorf("%s on %s: %w", i, m.cfg.Name, err)
			}
			if got != i.content.Digest {
				return fmt.Errorf("%s on %s: got %s", i, m.cfg.Name, got)
			}
			return nil
		})
	}
}

// pullElsewhere starts a pull of an image on one of the machines that do not store it, if there is one.
func (c *cluster) pullElsewhere(machines []*machine, i *image) {
	shuffled := c.sample(machines, len(machines))
	if at := slices.IndexFunc(shuffled, func(m *machine) bool { return !m.stores(i) }); at >= 0 {
		c.pull(shuffled[at:at+1], i)
	}
}

// fewestReplicas is the least number of running machines that store any one image. It counts no further than limit.
func (c *cluster) fewestReplicas(limit int) int {
	running := c.running()
	for _, i := range c.images {
		replicas := 0
		for _, m := range running {
			if replicas < limit && m.stores(i) {
				replicas++
			}
		}
		limit = replicas
	}
	return limit
}

// pulls runs pulls in the background and collects their outcome.
type pulls struct {
	running sync.WaitGroup
	mu      sync.Mutex
	outcome pullOutcome
}

type pullOutcome struct {
	count    int
	slowest  time.Duration
	failures []error
}

func (p *pulls) start(pull func() error) {
	p.running.Go(func() {
		start := time.Now()
		err := pull()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.outcome.count++
		p.outcome.slowest = max(p.outcome.slowest, time.Since(start))
		if err != nil {
			p.outcome.failures = append(p.outcome.failures, err)
		}
	})
}

func (p *pulls) wait() { p.running.Wait() }

// collect waits for the pulls, and returns the outcome of those since it was last called.
func (p *pulls) collect() pullOutcome {
	p.wait()
	outcome := p.outcome
	p.outcome = pullOutcome{}
	return outcome
}
