package gc

import (
	"context"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
)

// While other peers have room, a peer over its limit waits this long for them to
// take over its wanted replicas before it evicts those, and longer for an image's last replica.
const (
	migrationTimeout   = 20 * time.Second
	lastReplicaTimeout = 10 * time.Minute
)

// enforceQuota reacts to a disk that other programs fill, and to a lowered --max-size.
func (c *Collector) enforceQuota(ctx context.Context) {
	var overSince, lastAttempt time.Time
	migrating := true // it may have been before a restart
	for sleep(ctx, quotaInterval) {
		c.measureDisk()
		limit := c.Limit()
		over := c.cfg.Blobs.Used() - limit
		if over <= 0 {
			overSince = time.Time{}
		} else if overSince.IsZero() {
			overSince = time.Now()
		}
		if time.Since(lastAttempt) < recountInterval {
			continue
		}
		if excess := eviction.Limit(limit).Excess(c.committedBytes(limit)); excess > 0 && c.roomElsewhere(1) {
			lastAttempt = time.Now()
			migrating = true
			c.migrateReplicas(excess)
		} else if migrating && eviction.Limit(limit).Room(c.cfg.Blobs.Used()) > 0 {
			migrating = false
			c.cancelMigration()
		}
		if over > 0 {
			lastAttempt = time.Now()
			c.shrink(ctx, over, time.Since(overSince))
		}
	}
}

// shrink evicts as much of the bytes as it may.
func (c *Collector) shrink(ctx context.Context, bytes int64, overFor time.Duration) {
	if c.evicting.Acquire(ctx, 1) != nil {
		return
	}
	defer c.evicting.Release(1)
	request := eviction.Request{Bytes: bytes, Partial: true}
	canMigrate := c.roomElsewhere(1)
	if !canMigrate || overFor > migrationTimeout {
		request.DisplaceBefore = time.Now().Add(time.Hour) // however recently they were used
	}
	c.evict(ctx, request, canMigrate && overFor < lastReplicaTimeout)
}

// migrateReplicas asks for the least recently used wanted replicas to be made on other peers. They then become surplus here.
func (c *Collector) migrateReplicas(bytes int64) {
	wanted := slices.DeleteFunc(c.candidates(nil), func(local candidate) bool {
		return local.ID.Repo == "" || c.classOf(local.ID) < eviction.Wanted
	})
	for _, id := range eviction.Shed(wanted, bytes) {
		c.cfg.Replicas.SetMigrating(id, true)
	}
}

// cancelMigration clears the Migrating flags that migrateReplicas set.
func (c *Collector) cancelMigration() {
	for _, e := range c.cfg.Replicas.List() {
		if e.Image.Replica(c.cfg.Mesh.Name()).Migrating {
			c.cfg.Replicas.SetMigrating(e.ImageID(), false)
		}
	}
}
