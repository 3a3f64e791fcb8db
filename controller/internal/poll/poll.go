// Package poll asks the mesh what it holds, again and again, and passes each answer to the parts of the controller that act on it.
//
// Those parts do not call the Poller. When one of them has changed the mesh, it notifies the Wake signal.
package poll

import (
	"context"
	"log/slog"
	"time"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// A poll asks every peer. One follows soon after a change, and the interval then doubles.
// In a large mesh the interval is also at least costFactor times as long as the last poll took.
const (
	costFactor = 10
	timeout    = 5 * time.Minute
	// staleAfter is how long polls may fail before the inventory is marked stale. It is longer than a lone peer takes to restart.
	staleAfter = time.Minute
)

var interval = loop.Backoff{Initial: time.Second, Max: 30 * time.Second}

// Mesh is what gets polled. It is implemented by peers.Client.
type Mesh interface {
	Status(context.Context) (api.Status, error)
	Images(context.Context) (api.Images, error)
}

// Usage says which images the cluster needs. It is implemented by usage.Demands.
type Usage interface {
	All(context.Context) ([]usage.Demand, error)
}

// Listener reads the inventory itself, and only needs to know that it has changed.
type Listener interface{ InventoryChanged() }

// Prefetcher fetches what the mesh lacks. It is implemented by prefetch.Prefetcher.
type Prefetcher interface {
	Plan(context.Context, []usage.Demand, *peers.Inventory) (waiting bool)
	Problems() map[string]string
	Wait()
}

// CachedImages writes those objects. It is implemented by cachedimage.Reconciler.
type CachedImages interface {
	Sync(ctx context.Context, inventory *peers.Inventory, demands []usage.Demand, problems map[string]string) error
}

// Poller is run by the leader only.
type Poller struct {
	Mesh  Mesh
	Peers *peers.Tracker
	Usage Usage
	// Wake asks for an early poll.
	Wake loop.Signal
	Log  *slog.Logger

	// Each poll is stored in Inventory, and then goes to the others in this order.
	Inventory       *peers.LatestInventory
	Pins, ImageSets Listener
	Prefetcher      Prefetcher
	CachedImages    CachedImages
	// Dependents is counted before each poll, whether or not the mesh answers.
	Dependents *DependentCounter
}

// Run polls until ctx ends.
func (p *Poller) Run(ctx context.Context) error {
	defer p.Prefetcher.Wait()
	answeredAt := time.Now()
	for quietPolls := 0; ; {
		p.Dependents.report(ctx)
		last := p.Inventory.Load()
		cost, waiting, err := p.poll(ctx)
		if p.Inventory.Load() != last {
			answeredAt = time.Now()
		} else if last != nil && time.Since(answeredAt) > staleAfter {
			stale := *last
			stale.Stale = true
			p.Inventory.Store(&stale)
			p.ImageSets.InventoryChanged()
		}
		if err != nil && ctx.Err() == nil && p.Peers.AnyReady() {
			p.Log.Warn("polling the mesh", "error", err)
		}
		if waiting {
			quietPolls = 0
		}
		due := time.After(interval.Delay(quietPolls))
		// Not even Wake shortens this part of the interval.
		if !loop.Sleep(ctx, min(max(interval.Initial, costFactor*cost), interval.Max)) {
			return nil
		}
		select {
		case <-ctx.Done():
			return nil
		case <-p.Wake:
			quietPolls = 0
		case <-due:
			quietPolls++
		}
	}
}

// poll polls once. cost is how long the mesh worked on it, and waiting is whether the Prefetcher wants another poll soon.
// The prefetches that it starts run on until lifetime ends.
func (p *Poller) poll(lifetime context.Context) (cost time.Duration, waiting bool, err error) {
	ctx, cancel := context.WithTimeout(lifetime, timeout)
	defer cancel()
	status, err := p.Mesh.Status(ctx)
	if err != nil {
		return 0, false, err
	}
	began := time.Now()
	images, err := p.Mesh.Images(ctx)
	if err != nil {
		return 0, false, err
	}
	inventory := peers.NewInventory(images, status)
	// A poll that waited for a peer that did not answer was slow without loading the mesh, so it does not lengthen the interval.
	if !inventory.Partial {
		cost = time.Since(began)
	}
	// A peer that has just started does not know the others yet, so it leaves out their images without reporting them as silent.
	inventory.Partial = inventory.Partial || len(status.Peers) < len(p.Peers.Ready())
	p.Inventory.Store(inventory)
	p.Pins.InventoryChanged()
	p.ImageSets.InventoryChanged()
	demands, err := p.Usage.All(ctx)
	if err != nil {
		return cost, false, err
	}
	waiting = p.Prefetcher.Plan(lifetime, demands, inventory)
	return cost, waiting, p.CachedImages.Sync(ctx, inventory, demands, p.Prefetcher.Problems())
}
