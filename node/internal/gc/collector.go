// Package gc keeps the data directory within its quota, and removes what is expired or damaged.
//
// The quota is --max-size, or less when the disk would otherwise come near the kubelet's
// eviction threshold. When space is needed, the least valuable content is evicted first.
// What no peer relies on is evicted in the background, before a pull needs its space.
package gc

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metadata"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	quotaInterval   = time.Second
	recordsInterval = time.Minute
	sweepInterval   = 10 * time.Minute
)

// Records is what a Collector needs of the metadata store.
type Records interface {
	Image(record.ImageID) *record.Image
	DiskUse() int64
	RefreshPins(context.Context) bool
	RefreshOrSearch(context.Context, metadata.Query)
	CollectGarbage(ctx context.Context, expiry time.Duration)
}

// Availability tells other peers whether this one takes replicas.
type Availability interface {
	Draining() bool
	SetRoom(capacity, room int64)
}

// Config is what a Collector works with.
type Config struct {
	Mesh         *mesh.Mesh
	Blobs        *store.Store
	Disk         *disk.Monitor
	Records      Records
	Assessor     *replica.Assessor
	Replicas     *replica.Local
	Availability Availability
	Metrics      *metrics.Metrics
	Log          *slog.Logger

	// Dir is the data directory. MaxSize caps it, and MinFree is what must stay free on its disk.
	Dir              string
	MaxSize, MinFree int64
	// PinnedReserve is the part of MinFree that the wanted replicas of pinned images may take.
	PinnedReserve int64
	Expiry        time.Duration
	// ScrubRate is how fast stored content is read back, in bytes a second. 0 turns the scrub off.
	ScrubRate   int64
	PeerTimeout time.Duration
}

// Collector is safe for concurrent use.
type Collector struct {
	cfg      Config
	confirm  mesh.Method[[]record.ImageID, []bool]
	promises promises
	// evicting is held by the one eviction that may run at a time.
	evicting *semaphore.Weighted
	// expiryDue wakes the loop that removes unwanted images.
	expiryDue chan struct{}
	// diskLimit is what the blob store could use, when last measured, without leaving less than MinFree.
	diskLimit atomic.Int64

	mu sync.Mutex
	// classes says how readily each local image can be evicted, so that a pull need not assess them all.
	classes map[record.ImageID]eviction.Class
	// committed caches the space that wanted replicas take.
	committed         int64
	committedOutdated bool
	committedAt       time.Time
	writeFailure      error
	writeFailedAt     time.Time
}

// New registers the collector's call, and advertises the peer's room.
func New(cfg Config) *Collector {
	c := &Collector{
		cfg:               cfg,
		confirm:           mesh.Method[[]record.ImageID, []bool]{Name: "copy.confirm", Patience: 2 * cfg.PeerTimeout},
		promises:          promises{until: map[record.ImageID]time.Time{}},
		evicting:          semaphore.NewWeighted(1),
		expiryDue:         make(chan struct{}, 1),
		classes:           map[record.ImageID]eviction.Class{},
		committedOutdated: true,
	}
	mesh.Handle(cfg.Mesh, c.confirm, c.handleConfirm)
	c.measureDisk()
	cfg.Availability.SetRoom(cfg.MaxSize, c.Room())
	return c
}

// Run does the background work until ctx ends.
func (c *Collector) Run(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { c.enforceQuota(ctx) })
	loops.Go(func() { c.keepHeadroom(ctx) })
	loops.Go(func() {
		// This loop does no I/O, so other peers hear of a disk that holds up the other loops.
		for sleep(ctx, quotaInterval) {
			c.promises.forgetExpired()
			c.cfg.Availability.SetRoom(c.cfg.MaxSize, c.Room())
		}
	})
	loops.Go(func() { c.removeUnwanted(ctx) })
	loops.Go(func() { c.scrub(ctx) })
	loops.Go(func() {
		for sleep(ctx, recordsInterval) {
			c.cfg.Records.CollectGarbage(ctx, c.cfg.Expiry)
		}
	})
	for sleep(ctx, sweepInterval) {
		c.sweep()
	}
	loops.Wait()
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Observe takes note of an image's current state. Whoever assesses a changed image calls it.
func (c *Collector) Observe(state replica.State) {
	c.mu.Lock()
	defer c.mu.Unlock()
	old, known := c.classes[state.ID]
	if !state.Own.Present {
		delete(c.classes, state.ID)
		c.committedOutdated = c.committedOutdated || known
		return
	}
	class := worthOf(state).Class()
	c.classes[state.ID] = class
	c.committedOutdated = c.committedOutdated || !known || class != old
	if state.Unwanted {
		c.scheduleExpiry()
	}
}

// classOf protects an image that has not been observed yet.
func (c *Collector) classOf(id record.ImageID) eviction.Class {
	c.mu.Lock()
	defer c.mu.Unlock()
	if class, known := c.classes[id]; known {
		return class
	}
	return eviction.Protected
}

func worthOf(state replica.State) eviction.Worth {
	// If too few others are left, repair may be about to have an unlisted replica listed.
	needed := state.OwnCounts && state.Image.Unlisted != nil && state.Plan.Copies < state.Plan.Goal
	return eviction.Worth{
		Unwanted: state.Unwanted, Pinned: state.Demand.Pinned(), LastUsed: state.Image.LastUsed.Time(),
		Copies: state.Plan.Copies, Goal: state.Plan.Goal, Complete: state.Own.CoversAny(), Kept: state.OwnWanted || needed,
	}
}
