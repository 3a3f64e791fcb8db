// Package coordinator runs the distribution trees of the blobs for which this
// peer ranks first, and sends reports about other blobs to their coordinators.
package coordinator

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/singleflight"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	maxTrees      = 4096
	sweepInterval = 10 * time.Second
)

// Key names a distribution tree: the downloads of one blob from one registry.
type Key struct {
	Scope  string `cbor:"Scope"`
	Digest string `cbor:"Digest"`
}

type request struct {
	Key    Key         `cbor:"Key"`
	Report wave.Report `cbor:"Report"`
}

// Coordinator is safe for concurrent use.
type Coordinator struct {
	mesh   *mesh.Mesh
	method mesh.Method[request, wave.Advice]
	// rankings is keyed by digest.
	rankings *lru.Cache[string, ranking]

	mu      sync.Mutex
	trees   map[Key]*tree
	sweptAt time.Time
	// view is the member list with which the trees were last compared.
	view *mesh.View
}

// tree is guarded by Coordinator.mu.
type tree struct {
	wave   wave.Wave
	lookup singleflight.Group
	// waiting counts the reports that wait for the lookup. The tree must not be dropped meanwhile.
	waiting int
}

// New registers the coordinator's call. A coordinator that does not respond within timeout is skipped.
func New(m *mesh.Mesh, timeout time.Duration) *Coordinator {
	c := &Coordinator{mesh: m, trees: map[Key]*tree{}}
	c.method = mesh.Method[request, wave.Advice]{Name: "wave.advise", Patience: timeout, Datagrams: true}
	c.rankings, _ = lru.New[string, ranking](rememberedRankings) // fails only for a size below 1
	mesh.Handle(m, c.method, func(ctx context.Context, _ mesh.Member, r request) (wave.Advice, error) {
		return c.advise(ctx, r.Key, r.Report)
	})
	return c
}

// Announce tells the DHT that this peer has a blob.
func (c *Coordinator) Announce(key Key, size int64) {
	if wave.WorthAnnouncing(size) {
		c.mesh.Announce(key.Digest)
	}
}

func (c *Coordinator) advise(ctx context.Context, key Key, report wave.Report) (wave.Advice, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	view := c.mesh.View()
	c.forgetDeparted(view)
	t, err := c.treeOf(key)
	if err != nil {
		return wave.Advice{}, err
	}
	for _, name := range view.Suspects {
		// A suspect holder is avoided. A suspect peer that is still downloading is not, because its own reports show whether it works.
		if name != report.Parent && name != report.Peer && t.wave.Holds(name) {
			report.Avoid = append(report.Avoid, name)
		}
	}
	if t.wave.NeedsLookup(time.Now(), report) {
		c.awaitLookup(ctx, key, t)
	}
	return t.wave.Advise(time.Now(), report), nil
}

// forgetDeparted removes from all trees the peers that are no longer live. The caller holds mu.
func (c *Coordinator) forgetDeparted(view *mesh.View) {
	if c.view != nil && c.view.Epoch != view.Epoch {
		for before, after := range view.ChangesSince(c.view) {
			if after.Live() {
				continue
			}
			for _, t := range c.trees {
				t.wave.Forget(cmp.Or(before.Name, after.Name))
			}
		}
	}
	c.view = view
}

// treeOf finds or creates a tree. The caller holds mu.
func (c *Coordinator) treeOf(key Key) (*tree, error) {
	now := time.Now()
	if now.Sub(c.sweptAt) > sweepInterval || len(c.trees) >= maxTrees {
		c.sweep(now)
	}
	t := c.trees[key]
	if t == nil {
		if len(c.trees) >= maxTrees {
			return nil, errors.New("this peer coordinates too many downloads")
		}
		t = &tree{}
		c.trees[key] = t
	}
	return t, nil
}

// sweep drops the trees that are empty and, at the limit, those that only remember holders. The caller holds mu.
func (c *Coordinator) sweep(now time.Time) {
	c.sweptAt = now
	atLimit := len(c.trees) >= maxTrees
	for key, t := range c.trees {
		if t.waiting == 0 && (t.wave.Empty(now) || atLimit && t.wave.Idle()) {
			delete(c.trees, key)
		}
	}
}

// awaitLookup adds the holders that the DHT knows to a tree. Concurrent reports share one lookup, which ends
// within wave.LookupPatience and is not cancelled with any of them. The caller holds mu, which is released during the wait.
func (c *Coordinator) awaitLookup(ctx context.Context, key Key, t *tree) {
	done := t.lookup.DoChan("", func() (any, error) {
		holders := c.findHolders(context.WithoutCancel(ctx), key)
		c.mu.Lock()
		defer c.mu.Unlock()
		t.wave.AddHolders(time.Now(), holders)
		return nil, nil
	})
	t.waiting++
	c.mu.Unlock()
	<-done
	c.mu.Lock()
	t.waiting--
}

func (c *Coordinator) findHolders(ctx context.Context, key Key) (holders []wave.Holder) {
	ctx, cancel := context.WithTimeout(ctx, wave.LookupPatience)
	defer cancel()
	c.mesh.Find(ctx, key.Digest, func(member mesh.Member) bool {
		if member.Responsive() {
			holders = append(holders, wave.Holder{Peer: member.Name, Zone: member.Zone})
		}
		return len(holders) < wave.EnoughHolders
	})
	return holders
}
