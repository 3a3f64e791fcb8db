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
		if count := c.cfg.Replicas.Remove(c.removable(ctx, unwanted), nil); count > 0 {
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

// removable returns those of the images that are still unwanted. One may have been pinned or used on another peer
// while this one was away, so the shard owners are asked, but not for a replica that is only cache: every peer would ask at once.
func (c *Collector) removable(ctx context.Context, ids []record.ImageID) (removable []record.ImageID) {
	var toCheck []record.ImageID
	for _, id := range ids {
		if c.isUnwantedCache(id) {
			removable = append(removable, id)
		} else {
			toCheck = append(toCheck, id)
		}
	}
	if len(toCheck) == 0 || !c.cfg.Records.RefreshPins(ctx) {
		return removable
	}
	return append(removable, slices.DeleteFunc(toCheck, func(id record.ImageID) bool { return !c.stillUnwanted(ctx, id) })...)
}

// isUnwantedCache reports whether this peer's replica is unlisted, and its image has been evicted or has expired with another holder.
func (c *Collector) isUnwantedCache(id record.ImageID) bool {
	image := c.cfg.Records.Image(id)
	if image == nil || image.Unlisted == nil || !c.cfg.Assessor.Unwanted(id.Repo, image) {
		return false
	}
	return image.Tombstoned() || len(c.cfg.Assessor.OtherHolders(image)) > 0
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
