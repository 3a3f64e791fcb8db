// Package coordinator runs the waves for which this peer ranks first, and finds
// the coordinator of any other.
package coordinator

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	maxWaves   = 4096
	sweepEvery = 10 * time.Second
)

// Key names a wave: the downloads of one blob from one registry.
type Key struct {
	Scope  string `cbor:"Scope"`
	Digest string `cbor:"Digest"`
}

type question struct {
	Key    Key         `cbor:"Key"`
	Report wave.Report `cbor:"Report"`
}

// Coordinator is safe for concurrent use.
type Coordinator struct {
	mesh   *mesh.Mesh
	advise mesh.Method[question, wave.Advice]

	mu    sync.Mutex
	waves map[Key]*running
	swept time.Time
}

type running struct {
	wave  wave.Wave
	epoch uint64
	// lookedUp is set while the DHT is being asked, and closed when it has answered.
	lookedUp chan struct{}
}

// New registers the coordinator's calls. A coordinator that is silent for patience is passed over.
func New(m *mesh.Mesh, patience time.Duration) *Coordinator {
	c := &Coordinator{mesh: m, waves: map[Key]*running{}, advise: mesh.Method[question, wave.Advice]{Name: "wave.advise", Patience: patience}}
	mesh.Handle(m, c.advise, func(ctx context.Context, _ mesh.Member, q question) (wave.Advice, error) { return c.answer(ctx, q) })
	return c
}

// Announce tells the DHT that this peer has a blob.
func (c *Coordinator) Announce(key Key, size int64) {
	if wave.WorthAnnouncing(size) {
		c.mesh.Announce(key.Digest)
	}
}

// Report tells the wave's coordinator where a download stands, and returns its advice.
func (c *Coordinator) Report(ctx context.Context, key Key, report wave.Report) (wave.Advice, error) {
	method := c.advise
	method.Patience = report.Patience(method.Patience)
	view := c.mesh.View()
	responsive := slices.DeleteFunc(slices.Clone(view.Live), func(name string) bool { return !view.Member(name).Responsive() })
	for _, name := range rank.First(key.Digest, responsive, wave.Successors) {
		if name == c.mesh.Name() {
			break
		}
		advice, err := mesh.Call(ctx, c.mesh, name, method, question{key, report})
		if err == nil || ctx.Err() != nil {
			return advice, err
		}
	}
	return c.answer(ctx, question{key, report})
}

func (c *Coordinator) answer(ctx context.Context, q question) (wave.Advice, error) {
	view, report := c.mesh.View(), q.Report
	c.mu.Lock()
	defer c.mu.Unlock()
	r, err := c.running(q.Key, view)
	if err != nil {
		return wave.Advice{}, err
	}
	for _, member := range view.Members {
		// A holder that seems to hang is passed over. One that is downloading is not: its reports speak for it.
		if member.State == mesh.Suspect && member.Name != report.Parent && member.Name != report.Peer && r.wave.Holds(member.Name) {
			report.Avoid = append(report.Avoid, member.Name)
		}
	}
	if r.wave.NeedsLookup(time.Now(), report) {
		c.lookUp(ctx, q.Key, r)
	}
	return r.wave.Advise(time.Now(), report), nil
}

func (c *Coordinator) running(key Key, view *mesh.View) (*running, error) {
	now := time.Now()
	if now.Sub(c.swept) > sweepEvery || len(c.waves) >= maxWaves {
		c.sweep(now)
	}
	r := c.waves[key]
	if r == nil {
		if len(c.waves) >= maxWaves {
			return nil, errors.New("this peer coordinates too many downloads")
		}
		r = &running{epoch: view.Epoch}
		c.waves[key] = r
	}
	if r.epoch != view.Epoch {
		r.epoch = view.Epoch
		for _, member := range view.Members {
			if !member.Live() {
				r.wave.Forget(member.Name)
			}
		}
	}
	return r, nil
}

// sweep drops the waves that have ended and, when there are too many, those that only remember holders.
func (c *Coordinator) sweep(now time.Time) {
	c.swept = now
	crowded := len(c.waves) >= maxWaves
	for key, r := range c.waves {
		if r.lookedUp == nil && (r.wave.Empty(now) || crowded && r.wave.Idle()) {
			delete(c.waves, key)
		}
	}
}

// lookUp asks the DHT, once for all who are waiting. It releases the lock meanwhile.
func (c *Coordinator) lookUp(ctx context.Context, key Key, r *running) {
	done, leading := r.lookedUp, r.lookedUp == nil
	if leading {
		done = make(chan struct{})
		r.lookedUp = done
	}
	c.mu.Unlock()
	if !leading {
		<-done // within wave.LookupPatience
		c.mu.Lock()
		return
	}
	ctx, cancel := context.WithTimeout(ctx, wave.LookupPatience)
	defer cancel()
	var holders []wave.Holder
	c.mesh.Find(ctx, key.Digest, func(member mesh.Member) bool {
		if member.Responsive() {
			holders = append(holders, wave.Holder{Peer: member.Name, Zone: member.Zone})
		}
		return len(holders) < wave.EnoughHolders
	})
	c.mu.Lock()
	r.wave.AddHolders(time.Now(), holders)
	r.lookedUp = nil
	close(done)
}
