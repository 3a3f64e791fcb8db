package gc

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
	"github.com/kuik-mesh/kuik-mesh/node/internal/datadir"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// recountInterval limits how often the whole store is scanned.
	recountInterval = 2 * time.Second
	// writeFailureMemory is how long a failed write keeps this peer from taking replicas.
	writeFailureMemory = 15 * time.Second
	// maxAllocations bounds the tries for one blob, as another download may take the room that was just freed.
	maxAllocations = 3
)

// Allocation is a request for the space to store one item.
type Allocation struct {
	// Image lists the item. Its digest is empty for content that no record lists.
	Image record.ImageID
	Item  record.Item
	// Registry and Label are passed on to the blob store.
	Registry, Label string
	// Exists is set once the item is known to exist with its size. Wanted replicas are not evicted for one that may not.
	Exists bool
	// Displace allows evicting older unpinned images even if other peers have room.
	Displace bool
}

// Limit is how much the blob store may use now. It does not touch the disk.
func (c *Collector) Limit() int64 {
	limit, _ := c.limit()
	return limit
}

// limit also reports whether the disk's free space sets the limit, and not MaxSize.
func (c *Collector) limit() (limit int64, byDisk bool) {
	limit = c.cfg.MaxSize - c.cfg.Records.DiskUse()
	onDisk := c.diskLimit.Load()
	return max(min(limit, onDisk), 0), onDisk < limit
}

// pinnedLimit is Limit for a pinned image that lacks replicas and has nowhere else to go.
func (c *Collector) pinnedLimit() int64 {
	byDisk := min(c.diskLimit.Load(), c.cfg.MaxSize) + c.cfg.PinnedReserve
	return max(min(c.cfg.MaxSize-c.cfg.Records.DiskUse(), byDisk), 0)
}

// measureDisk waits for the disk, however long that takes.
func (c *Collector) measureDisk() {
	err := c.cfg.Disk.Do(disk.Read, func() error {
		space, err := datadir.DiskOf(c.cfg.Dir)
		if err == nil {
			c.diskLimit.Store(c.cfg.Blobs.Used() - c.cfg.Blobs.Unwritten() + space.Free - c.cfg.MinFree)
		}
		return err
	})
	if err != nil {
		c.diskLimit.Store(math.MaxInt64)
	}
}

// Allocate makes room for an item, and starts to store it. It waits for the disk, however long that takes.
func (c *Collector) Allocate(ctx context.Context, a Allocation) (*store.Sparse, error) {
	sparse, err := c.allocateWithin(ctx, a, c.Limit)
	if errors.Is(err, store.ErrNoRoom) && c.mayUseReserve(a) {
		// The peer is then over its Limit, so enforceQuota evicts all that is not pinned.
		return c.allocateWithin(ctx, a, c.pinnedLimit)
	}
	return sparse, err
}

// mayUseReserve reports whether an item belongs to a pinned image for which other images could be evicted.
func (c *Collector) mayUseReserve(a Allocation) bool {
	image := c.cfg.Records.Image(a.Image)
	if image == nil || c.pinnedLimit() <= c.Limit() {
		return false
	}
	state := c.cfg.Assessor.Assess(a.Image.Repo, image)
	return state.Demand.Pinned() && !c.displaceFor(state, a.Displace, c.pinnedLimit()).IsZero()
}

func (c *Collector) allocateWithin(ctx context.Context, a Allocation, limit func() int64) (*store.Sparse, error) {
	blobs := c.cfg.Blobs
	create := func() (*store.Sparse, error) {
		c.measureDisk()
		return blobs.CreateSparse(a.Registry, a.Item.Digest, a.Item.Size, a.Label, limit())
	}
	sparse, err := create()
	if !errors.Is(err, store.ErrNoRoom) {
		return sparse, err
	}
	if c.evicting.Acquire(ctx, 1) != nil {
		return nil, context.Cause(ctx)
	}
	defer c.evicting.Release(1)
	size := store.Footprint(a.Item.Size)
	for try := 0; try < maxAllocations && errors.Is(err, store.ErrNoRoom) && size <= limit(); try++ {
		if !c.evict(ctx, eviction.Request{Bytes: blobs.Used() + size - limit(), DisplaceBefore: c.displaceBefore(a, limit())}, false) {
			break
		}
		sparse, err = create()
	}
	if errors.Is(err, store.ErrNoRoom) {
		err = fmt.Errorf("%w for %s, with %s of %s in use",
			store.ErrNoRoom, bytesText(a.Item.Size), bytesText(blobs.Used()), bytesText(limit()))
	}
	return sparse, err
}

func bytesText(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

// displaceBefore returns the last use before which wanted replicas may be evicted for an allocation. That is
// allowed only when no peer has room, and never for a surplus replica or for an image that cannot fit anyway.
func (c *Collector) displaceBefore(a Allocation, limit int64) time.Time {
	var never time.Time
	if !a.Exists {
		return never
	}
	image := c.cfg.Records.Image(a.Image)
	if image == nil {
		if isNewRoot := a.Image.Digest != ""; isNewRoot && !c.roomElsewhere(a.Item.Size) {
			return time.Now()
		}
		return never
	}
	return c.displaceFor(c.cfg.Assessor.Assess(a.Image.Repo, image), a.Displace, limit)
}

func (c *Collector) displaceFor(state replica.State, offered bool, limit int64) time.Time {
	if state.Footprint > limit {
		return time.Time{}
	}
	return worthOf(state).DisplaceBefore(time.Now(), offered, func() bool { return c.roomElsewhere(state.Footprint) })
}

func (c *Collector) roomElsewhere(size int64) bool {
	return slices.ContainsFunc(c.cfg.Mesh.View().Members, func(m mesh.Member) bool {
		return m.Name != c.cfg.Mesh.Name() && m.Live() && !m.Draining && m.Room >= size
	})
}

// CanStore reports whether this peer can take the missing bytes of an image. With displace, it may evict older images for them.
func (c *Collector) CanStore(state replica.State, missing int64, displace bool) bool {
	if c.cfg.Availability.Draining() || c.diskUnfit() {
		return false
	}
	if missing <= c.Room() {
		return true
	}
	limit := c.Limit()
	if state.Demand.Pinned() {
		limit = c.pinnedLimit()
	}
	if !displace || state.Footprint > limit {
		return false
	}
	request := eviction.Request{
		Bytes:          c.cfg.Blobs.Used() + missing - limit,
		DisplaceBefore: worthOf(state).DisplaceBefore(time.Now(), true, nil),
		Reading:        c.isBeingRead,
	}
	if request.Bytes <= 0 {
		return true
	}
	_, _, fits := eviction.Choose(c.candidates(nil), request)
	return fits
}

// Room is what this peer can take without evicting a wanted replica.
func (c *Collector) Room() int64 {
	if c.diskUnfit() {
		return 0
	}
	limit := c.Limit()
	return eviction.Limit(limit).Room(c.committedBytes(limit))
}

// committedBytes is the space that wanted replicas take.
func (c *Collector) committedBytes(limit int64) int64 {
	// In a nearly empty store the total is close enough, and needs no scan.
	if used := c.cfg.Blobs.Used(); used <= limit/8 {
		return used
	}
	if committed, current := c.cachedCommitted(); current {
		return committed
	}
	var committed int64
	counted := map[digest.Digest]bool{}
	for _, e := range c.cfg.Replicas.List() {
		if c.classOf(e.ImageID()) < eviction.Wanted {
			continue
		}
		for item := range e.Image.Items() {
			if !counted[item.Digest] && c.cfg.Blobs.Has(item.Digest, item.Size) {
				counted[item.Digest] = true
				committed += store.Footprint(item.Size)
			}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.committed = committed
	return committed
}

// cachedCommitted reports false to the one caller that is to recount.
func (c *Collector) cachedCommitted() (committed int64, current bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.committedOutdated || time.Since(c.committedAt) <= recountInterval {
		return c.committed, true
	}
	c.committedOutdated = false
	c.committedAt = time.Now()
	return 0, false
}

// WriteFailed records that the disk refused content.
func (c *Collector) WriteFailed(err error) {
	if c.WriteFailure() == nil {
		c.cfg.Log.Warn("cannot store content; streaming it through instead", "error", err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writeFailure = err
	c.writeFailedAt = time.Now()
}

// WriteFailure returns the error of a recent failed write, or nil.
func (c *Collector) WriteFailure() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.writeFailedAt) > writeFailureMemory {
		return nil
	}
	return c.writeFailure
}

// DiskSlow reports whether the disk is frozen, or too slow for this peer to take replicas.
func (c *Collector) DiskSlow() bool { return c.cfg.Disk.Slow() }

func (c *Collector) diskUnfit() bool { return c.WriteFailure() != nil || c.DiskSlow() }

// DiskLow reports whether MinFree keeps this peer from taking replicas.
func (c *Collector) DiskLow() bool {
	_, byDisk := c.limit()
	return byDisk && c.Room() == 0
}
