package gc

import (
	"context"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

const (
	// newBlobGrace protects a manifest between its arrival and the record that lists it.
	newBlobGrace = 10 * time.Second
	// partialGrace protects a partial download that is about to be resumed.
	partialGrace = 5 * time.Second
	// maxSelections bounds how often victims are chosen again after some turned out to be needed.
	maxSelections = 8
)

// candidate is something that can be evicted: a replica, or a blob that no local image lists, whose ID has no repository.
type candidate = eviction.Copy[record.ImageID]

// corrections raise the class of replicas that one eviction has found to be needed after all.
type corrections map[record.ImageID]eviction.Class

func (c *Collector) isBeingRead(d string) bool { return c.cfg.Blobs.Reading(digest.Digest(d)) }

// candidates describes all stored content.
func (c *Collector) candidates(corrected corrections) []candidate {
	var all []candidate
	listed := map[digest.Digest]bool{}
	for _, e := range c.cfg.Replicas.List() {
		id := e.ImageID()
		local := candidate{ID: id, Class: max(c.classOf(id), corrected[id]), LastUsed: e.Image.LastUsed.Time()}
		if c.cfg.Replicas.InUse(id) || c.promises.active(id) {
			local.Class = eviction.Protected
		}
		for item := range e.Image.Items() {
			if c.cfg.Blobs.Has(item.Digest, item.Size) {
				listed[item.Digest] = true
				local.Blobs = append(local.Blobs, eviction.Blob{Digest: item.Digest.String(), Size: store.Footprint(item.Size)})
			}
		}
		all = append(all, local)
	}
	for _, blob := range c.cfg.Blobs.List() {
		if !listed[blob.Digest] && time.Since(blob.Stored) > newBlobGrace {
			id := record.ImageID{Digest: blob.Digest}
			all = append(all, candidate{
				ID: id, Class: max(eviction.Garbage, corrected[id]), LastUsed: blob.Stored,
				Blobs: []eviction.Blob{{Digest: blob.Digest.String(), Size: store.Footprint(blob.Size)}},
			})
		}
	}
	return all
}

// evict frees space, and reports whether it freed enough. With keepLast, a wanted replica
// is evicted only if another holder confirms its own. The caller holds evicting.
func (c *Collector) evict(ctx context.Context, request eviction.Request, keepLast bool) bool {
	request.Spare = eviction.Limit(c.cfg.MaxSize).Spare()
	return c.evictSparing(ctx, request, corrections{}, partialGrace, keepLast)
}

// evictSparing is evict that starts from some corrections, and keeps the partial downloads that have been idle for less than grace.
func (c *Collector) evictSparing(ctx context.Context, request eviction.Request, corrected corrections, grace time.Duration, keepLast bool) bool {
	before := c.cfg.Blobs.Used()
	c.cfg.Blobs.DropPartials(time.Now().Add(-grace))
	request.Bytes -= before - c.cfg.Blobs.Used()
	if request.Bytes <= 0 {
		return true
	}
	request.Reading = c.isBeingRead
	for range maxSelections {
		victims, _, enough := eviction.Choose(c.candidates(corrected), request)
		if len(victims) == 0 {
			return false
		}
		if c.removeVictims(ctx, victims, corrected, keepLast) {
			return enough
		}
	}
	return false
}

// removeVictims removes all the victims or none. It removes none if a fresh assessment, or
// the other holders, show that one is needed more than was thought, and adds that one to corrected.
func (c *Collector) removeVictims(ctx context.Context, victims []candidate, corrected corrections, keepLast bool) (removed bool) {
	var images []record.ImageID
	var unlisted []digest.Digest
	var toConfirm []replica.State
	misjudged := false
	for _, victim := range victims {
		image := c.cfg.Records.Image(victim.ID)
		if image == nil {
			unlisted = append(unlisted, victim.ID.Digest)
			continue
		}
		images = append(images, victim.ID)
		state := c.cfg.Assessor.Assess(victim.ID.Repo, image)
		if class := worthOf(state).Class(); class > victim.Class {
			corrected[victim.ID] = class
			misjudged = true
		} else if victim.Class == eviction.Surplus || victim.Class == eviction.Wanted && keepLast {
			toConfirm = append(toConfirm, state)
		}
	}
	if misjudged || !c.promises.beginRemoval(images) {
		return false
	}
	defer c.promises.endRemoval()
	unconfirmed := c.unconfirmed(ctx, toConfirm)
	for _, state := range unconfirmed {
		corrected[state.ID] = worthOf(state).Needed()
		if keepLast {
			corrected[state.ID] = eviction.Protected
		}
	}
	if len(unconfirmed) > 0 {
		return false
	}
	count := c.cfg.Replicas.Remove(images, unlisted)
	c.cfg.Metrics.Evicted.Add(float64(count))
	c.cfg.Log.Info("made room", "images", count, "unlisted_blobs", len(unlisted))
	return true
}
