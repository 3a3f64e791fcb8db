package gc

import (
	"context"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
)

const (
	// surplusGrace keeps a surplus replica that has just been pulled, for the peers that are late in the same rollout.
	surplusGrace = 30 * time.Second
	// incompleteGrace keeps what a retry may yet complete, and blobs whose records may yet come back from the mesh.
	incompleteGrace = 10 * time.Minute
	// headroomRetry follows a pass that freed too little. Each pass may make other holders
	// promise to keep their replicas, and they must be free of those promises in between.
	headroomRetry = 2 * eviction.PromiseFor
)

// keepHeadroom evicts before space is needed, so that a pull into a full cache waits for no eviction.
func (c *Collector) keepHeadroom(ctx context.Context) {
	started := time.Now()
	for pause := surplusGrace; sleep(ctx, pause); {
		pause = quotaInterval
		if enough := c.evictToLowWatermark(ctx, started); !enough {
			pause = headroomRetry
		}
	}
}

// evictToLowWatermark evicts no wanted replica, so it gives replication nothing to do.
func (c *Collector) evictToLowWatermark(ctx context.Context, started time.Time) (enough bool) {
	if c.evicting.Acquire(ctx, 1) != nil {
		return false
	}
	defer c.evicting.Release(1)
	before := c.cfg.Blobs.Used()
	bytes := eviction.Limit(c.Limit()).Reclaim(before)
	if bytes == 0 || c.cfg.Disk.Stalled() {
		return true
	}
	request := eviction.Request{Bytes: bytes, Partial: true}
	return c.evictSparing(ctx, request, c.sparedInBackground(started), incompleteGrace, true)
}

// sparedInBackground protects the content that is evicted only when its space is really needed.
func (c *Collector) sparedInBackground(started time.Time) corrections {
	stored := map[digest.Digest]time.Time{}
	for _, blob := range c.cfg.Blobs.List() {
		stored[blob.Digest] = blob.Stored
	}
	spared := corrections{}
	for _, local := range c.candidates(nil) {
		age := time.Since(started)
		for _, blob := range local.Blobs {
			age = min(age, time.Since(stored[digest.Digest(blob.Digest)]))
		}
		grace := incompleteGrace
		if local.Class == eviction.Surplus {
			grace = surplusGrace
		}
		// An unwanted image is left to removeUnwanted, which first asks whether it has been pinned or used elsewhere.
		unwanted := local.Class == eviction.Garbage && local.ID.Repo != ""
		if unwanted || age < grace {
			spared[local.ID] = eviction.Protected
		}
	}
	return spared
}
