package gc

import (
	"context"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
)

const (
	// expiryDelay gathers the images that become unwanted together, and paces the retries.
	expiryDelay = 250 * time.Millisecond
	// unlistedLifetime is how long a blob that no record lists is kept, since its records may yet come back from the mesh.
	unlistedLifetime = time.Hour
	partialLifetime  = 24 * time.Hour
)

func (c *Collector) scheduleExpiry() {
	select {
	case c.expiryDue <- struct{}{}:
	default:
	}
}

// removeUnwanted removes the images that have expired or been evicted from the mesh.
func (c *Collector) removeUnwanted(ctx context.Context) {
	for {
		select {
		case <-c.expiryDue:
		case <-ctx.Done():
		}
		if !sleep(ctx, expiryDelay) {
			return
		}
		unwanted := c.observedUnwanted()
		if len(unwanted) == 0 {
			continue
		}
		c.scheduleExpiry() // some may be in use now, and are tried again
		// An image may have been pinned or used on another peer while this one was away.
		if !c.cfg.Records.RefreshPins(ctx) {
			continue
		}
		unwanted = slices.DeleteFunc(unwanted, func(id record.ImageID) bool { return !c.stillUnwanted(ctx, id) })
		if count := c.cfg.Replicas.Remove(unwanted, nil); count > 0 {
			c.cfg.Metrics.Evicted.Add(float64(count))
			c.cfg.Log.Info("removed expired or evicted images", "images", count)
		}
	}
}

func (c *Collector) observedUnwanted() []record.ImageID {
	c.mu.Lock()
	defer c.mu.Unlock()
	var unwanted []record.ImageID
	for id, class := range c.classes {
		if class == eviction.Garbage {
			unwanted = append(unwanted, id)
		}
	}
	return unwanted
}

func (c *Collector) stillUnwanted(ctx context.Context, id record.ImageID) bool {
	c.cfg.Records.RefreshOrSearch(ctx, metadata.Query{Repo: id.Repo, Digest: id.Digest})
	image := c.cfg.Records.Image(id)
	if image == nil {
		c.Observe(replica.State{ID: id})
		return false
	}
	return c.cfg.Assessor.Unwanted(id.Repo, image) && ctx.Err() == nil
}

// sweep removes old blobs that no record lists, and partial downloads that nobody has resumed.
func (c *Collector) sweep() {
	c.cfg.Blobs.Audit()
	var unlisted []digest.Digest
	for _, stored := range c.candidates(nil) {
		if stored.ID.Repo == "" && time.Since(stored.LastUsed) > unlistedLifetime {
			unlisted = append(unlisted, stored.ID.Digest)
		}
	}
	c.cfg.Replicas.Remove(nil, unlisted)
	c.cfg.Blobs.DropPartials(time.Now().Add(-partialLifetime))
}
