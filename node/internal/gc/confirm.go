package gc

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/eviction"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// promises keeps two peers from each evicting a replica on the strength of the other's. A peer that has
// confirmed its replica promises to keep it for a while, and a peer that is removing one does not confirm it.
type promises struct {
	mu       sync.Mutex
	until    map[record.ImageID]time.Time
	removing []record.ImageID
}

// give promises to keep a replica, unless it is being removed.
func (p *promises) give(id record.ImageID) (given bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.Contains(p.removing, id) {
		return false
	}
	p.until[id] = time.Now().Add(eviction.PromiseFor)
	return true
}

func (p *promises) active(id record.ImageID) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Now().Before(p.until[id])
}

// beginRemoval refuses promises for these replicas until endRemoval. It reports false if one is already promised.
func (p *promises) beginRemoval(ids []record.ImageID) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.ContainsFunc(ids, func(id record.ImageID) bool { return time.Now().Before(p.until[id]) }) {
		return false
	}
	p.removing = ids
	return true
}

func (p *promises) endRemoval() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.removing = nil
}

func (p *promises) forgetExpired() {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.until, func(_ record.ImageID, until time.Time) bool { return time.Now().After(until) })
}

// handleConfirm says, after a look at the disk, which of the images this peer has and will keep.
func (c *Collector) handleConfirm(_ context.Context, _ mesh.Member, ids []record.ImageID) ([]bool, error) {
	confirmed := make([]bool, len(ids))
	for i, id := range ids {
		promised := c.promises.give(id)
		image := c.cfg.Records.Image(id)
		if !promised || image == nil {
			continue
		}
		for item := range image.Items() {
			c.cfg.Blobs.Check(item.Digest)
		}
		degraded := c.cfg.Replicas.Recheck(id)
		// A stalled disk has not been looked at, and may never give the replica back.
		confirmed[i] = !degraded && !c.cfg.Disk.Stalled() && c.cfg.Assessor.Assess(id.Repo, image).OwnCounts
	}
	return confirmed, nil
}

// unconfirmed asks the wanted holders of these images, and returns the images that too few of them confirm.
func (c *Collector) unconfirmed(ctx context.Context, states []replica.State) []replica.State {
	byHolder := map[string][]record.ImageID{}
	for _, state := range states {
		for _, holder := range state.Plan.Keep {
			byHolder[holder] = append(byHolder[holder], state.ID)
		}
	}
	var mu sync.Mutex
	var calling sync.WaitGroup
	confirmations := map[record.ImageID]int{}
	view := c.cfg.Mesh.View()
	for holder, ids := range byHolder {
		if !view.Member(holder).Responsive() {
			continue
		}
		calling.Go(func() {
			confirmed, _ := mesh.Call(ctx, c.cfg.Mesh, holder, c.confirm, ids) // a failed call confirms nothing
			mu.Lock()
			defer mu.Unlock()
			for i, yes := range confirmed[:min(len(confirmed), len(ids))] {
				if yes {
					confirmations[ids[i]]++
				}
			}
		})
	}
	calling.Wait()
	return slices.DeleteFunc(states, func(state replica.State) bool { return worthOf(state).Vouched(confirmations[state.ID]) })
}
