package replication

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

// resyncInterval is the longest that an image goes without being reconciled.
const resyncInterval = 10 * time.Minute

// trackedImage is what the replicator remembers of an image between passes.
type trackedImage struct {
	due time.Time
	// pendingSince is since when the image has needed some action, or zero.
	pendingSince   time.Time
	condition      Condition
	conditionSince time.Time
	pinned         bool
	// missingPlatforms are the kept platforms that the image's source lacks.
	missingPlatforms []string
	refusals         map[string]refusal // by peer
}

// refusal is a peer's recent refusal to take a replica.
type refusal struct {
	until time.Time
	// evenIfDisplacing means that evicting other images there would not help.
	evenIfDisplacing bool
}

// reconcile compares each image's replicas with those wanted, and starts whatever this peer has to do about it.
func (r *Replicator) reconcile(ctx context.Context, ids map[record.ImageID]struct{}) {
	offers := map[string][]offer{}
	for id := range ids {
		if ctx.Err() != nil {
			return
		}
		state, relevant := r.assess(id)
		if !relevant {
			r.mu.Lock()
			delete(r.images, id)
			r.mu.Unlock()
			continue
		}
		r.applyRefusals(&state)
		r.track(state)
		if state.Unwanted {
			continue
		}
		// A pull under way queues the image itself when it ends, with its credentials.
		if ownReplicaIncomplete(state) && !r.cfg.Replicas.InUse(id) {
			r.jobs.add(id, task{})
		}
		if r.makesOffers(state) {
			r.renewIfPinned(state)
			for _, planned := range state.Plan.Offers {
				offers[planned.To] = append(offers[planned.To], newOffer(state, planned))
			}
		}
	}
	for peer, all := range offers {
		r.sendOffers(ctx, peer, all)
	}
}

// ownReplicaIncomplete reports whether the mesh relies on this peer for a replica that lacks something.
func ownReplicaIncomplete(state replica.State) bool {
	reliedOn := state.Own.Present && (state.Plan.Copies == 0 || state.OwnWanted)
	return reliedOn && !state.Own.Covers(state.Contents.Marks()...)
}

// assess first corrects this peer's replica status. An image is relevant to the peers that have it and to its shard owners.
func (r *Replicator) assess(id record.ImageID) (_ replica.State, relevant bool) {
	if degraded := r.cfg.Replicas.Recheck(id); degraded {
		r.jobs.add(id, task{})
	}
	image := r.cfg.Records.Image(id)
	if image == nil {
		return replica.State{}, false
	}
	state := r.cfg.Assessor.Assess(id.Repo, image)
	r.cfg.Quota.Observe(state)
	return state, state.Own.Present || r.cfg.Records.OwnsShard(id.Repo)
}

// applyRefusals plans again without the peers that have refused the image, and without this one if it cannot fetch it.
func (r *Replicator) applyRefusals(state *replica.State) {
	refusals := map[string]refusal{}
	r.mu.Lock()
	if tracked := r.images[state.ID]; tracked != nil {
		maps.DeleteFunc(tracked.refusals, func(_ string, old refusal) bool { return time.Now().After(old.until) })
		maps.Copy(refusals, tracked.refusals)
	}
	r.mu.Unlock()
	if r.Failing(state.ID) {
		refusals[r.cfg.Mesh.Name()] = refusal{evenIfDisplacing: true}
	}
	if len(refusals) == 0 {
		return
	}
	for i, candidate := range state.Situation.Live {
		if refused, found := refusals[candidate.Name]; found {
			state.Situation.Live[i].Refused(refused.evenIfDisplacing)
		}
	}
	state.Plan = placement.Repair(state.Situation)
}

// makesOffers reports whether this peer is the one to offer the image to others.
func (r *Replicator) makesOffers(state replica.State) bool {
	if state.Plan.Copies == 0 {
		// An image that does not fit here is offered to others, which fetch it from upstream themselves.
		return state.Own.Present && isNoRoom(r.jobs.failure(state.ID))
	}
	view := r.cfg.Mesh.View()
	return state.Plan.Sender(func(name string) bool { return view.Member(name).Responsive() }) == r.cfg.Mesh.Name()
}

// renewIfPinned counts a pin as a use, so that an image does not expire the moment that it is unpinned.
func (r *Replicator) renewIfPinned(state replica.State) {
	image := state.Image
	if state.Demand.Pinned() && (image.Tombstoned() || time.Since(image.LastUsed.Time()) >= r.pinRenewal()) {
		r.cfg.Records.Write(record.Entry{Repo: state.ID.Repo, Image: image.UsedUpdate(time.Now())})
	}
}

func (r *Replicator) pinRenewal() time.Duration { return r.cfg.Expiry / 16 }

// track records the image's condition, and schedules its next pass.
func (r *Replicator) track(state replica.State) {
	now := time.Now()
	condition := conditionOf(state, r.jobs.failure(state.ID))
	r.mu.Lock()
	defer r.mu.Unlock()
	tracked := r.images[state.ID]
	if tracked == nil {
		tracked = &trackedImage{}
		r.images[state.ID] = tracked
	}
	if (tracked.condition == Healthy) != (condition == Healthy) {
		tracked.conditionSince = now
	}
	tracked.condition = condition
	tracked.pinned = state.Demand.Pinned()
	tracked.missingPlatforms = nil
	if !state.Unwanted {
		tracked.missingPlatforms = state.Image.MissingPlatforms(state.Contents.Platforms)
	}

	hasOffers := len(state.Plan.Offers) > 0 && state.Plan.Copies > 0
	pending := !state.Unwanted && (condition != Healthy || ownReplicaIncomplete(state) || hasOffers || len(tracked.refusals) > 0)
	if !pending {
		tracked.pendingSince = time.Time{}
	} else if tracked.pendingSince.IsZero() {
		tracked.pendingSince = now
	}
	r.schedule(tracked, r.nextPass(state, tracked.pendingSince, now))
}

// nextPass returns the first time at which the image's plan can change although nothing else has.
func (r *Replicator) nextPass(state replica.State, pendingSince, now time.Time) time.Time {
	times := []time.Time{now.Add(resyncInterval), state.Image.LastUsed.Time().Add(r.cfg.Expiry)}
	if state.Demand.Pinned() {
		times = append(times, now.Add(r.pinRenewal()))
	}
	if state.Plan.Unbalanced {
		times = append(times, state.SettlesAt)
	}
	for _, vanished := range state.Situation.Vanished {
		times = append(times, now.Add(state.Situation.RepairDelay-vanished.For))
	}
	if !pendingSince.IsZero() {
		times = append(times, now.Add(placement.ReviewAfter(now.Sub(pendingSince))))
	}
	future := slices.DeleteFunc(times, func(t time.Time) bool { return !t.After(now) })
	return slices.MinFunc(future, time.Time.Compare)
}
