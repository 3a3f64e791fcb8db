// Package poll asks the mesh what it holds, again and again, and passes each answer to the parts of the controller that act on it.
//
// Those parts do not call the Poller. When one of them has changed the mesh, it notifies the Wake signal.
package poll

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/shards"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// A poll follows soon after a change, and the interval then doubles.
// After a census, which asks every peer, the interval is also at least costFactor times as long as that took.
const (
	costFactor = 10
	timeout    = 5 * time.Minute
	// staleAfter is how long polls may fail before the inventory is marked stale. It is longer than a lone peer takes to restart.
	staleAfter = time.Minute
)

var interval = loop.Backoff{Initial: time.Second, Max: 30 * time.Second}

// Shards reads the records of the shard owners. It is implemented by shards.Follower.
type Shards interface {
	Read(context.Context, []usage.Demand) (_ *peers.Inventory, unfinished bool, _ error)
}

// Mesh takes a census, while too many peers cannot report their shards. It is implemented by peers.Client.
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
	Shards Shards
	Mesh   Mesh
	Peers  *peers.Tracker
	Usage  Usage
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

// poll polls once. cost is that of a census, and waiting is whether another poll should follow soon.
// The prefetches that it starts run on until lifetime ends.
func (p *Poller) poll(lifetime context.Context) (cost time.Duration, waiting bool, err error) {
	ctx, cancel := context.WithTimeout(lifetime, timeout)
	defer cancel()
	demands, err := p.Usage.All(ctx)
	if err != nil {
		return 0, false, err
	}
	inventory, unfinished, err := p.Shards.Read(ctx, demands)
	if errors.Is(err, shards.ErrOldPeers) {
		inventory, cost, err = p.census(ctx)
	}
	if err != nil {
		return cost, false, err
	}
	p.Inventory.Store(inventory)
	p.Pins.InventoryChanged()
	p.ImageSets.InventoryChanged()
	// The demands depend on the inventory, through sizes and digests.
	demands, err = p.Usage.All(ctx)
	if err != nil {
		return cost, false, err
	}
	waiting = p.Prefetcher.Plan(lifetime, demands, inventory)
	return cost, waiting || unfinished, p.CachedImages.Sync(ctx, inventory, demands, p.Prefetcher.Problems())
}
