package planner

import (
	"maps"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

const (
	// leaveGrace is how long a last replica waits for holders that said they were stopping.
	// When a whole mesh is stopped, its own peer is about to stop too.
	leaveGrace = 10 * time.Second

	// An image with more than manyHolders rests for restPerHolder times their number after each
	// review. Each of them changes the record as it finishes, and each review sorts them all.
	manyHolders   = 64
	restPerHolder = 500 * time.Microsecond
)

// Tracker is what one peer remembers of an image between reviews. The zero Tracker is ready to use.
type Tracker struct {
	// HeldAtStart is set if the peer had the image when it started, so the holders that it has not met may be restarting too.
	HeldAtStart bool

	refusals map[string]refusal // by peer
	offers   offerLog
	// repairs are the last plan's offers of missing replicas, which their peers may be fetching.
	repairs []placement.Offer
	// pendingSince is since when the image has needed some action, or zero.
	pendingSince time.Time
	// moves are the peers that balancing would give a replica. The last of them was added at movesSince.
	moves      map[string]bool
	movesSince time.Time
	restUntil  time.Time

	// The rest describes the last plan, for Touches.
	planned bool
	waiting bool
	group   Group
	key     string
	// places is nil if there are fewer than wanted.
	places  []placement.Peer
	targets []placement.Offer
}

// refusal is a peer's recent refusal to take a replica.
type refusal struct {
	until time.Time
	// outright means that evicting other images there would not help.
	outright bool
}

// Plan works out what should happen to the image now. Call Schedule afterwards.
func (t *Tracker) Plan(now time.Time, image Image, live Live) placement.Plan {
	maps.DeleteFunc(t.refusals, func(_ string, old refusal) bool { return now.After(old.until) })
	if len(t.targets) > 0 && !image.Replicated() {
		// The peers that were offered a replica may be fetching it. Another group's places would add needless ones.
		image.Group = t.group
	}
	situation := image.situation(image.candidates(live, t.refusals, t.repairs))
	situation.Restarting = t.restarting(image)
	situation.Settled = true
	plan := image.repair(situation)
	t.keepRepairs(image, &plan, situation.Live)

	t.planned = true
	t.waiting = plan.Waiting
	t.group = image.Group
	t.key = situation.Repo
	t.places = image.places(situation.Live)
	t.targets = nil
	if t.places != nil {
		t.targets = plan.Offers
	}
	t.noteMoves(now, plan)
	if plan.Balancing && now.Before(t.settlesAt(image)) {
		plan.Offers = nil
		plan.Balancing = false
	}
	return plan
}

// keepRepairs has a plan repeat the offers that are under way, in place of others that have become better since.
// Otherwise each change of members during a repair would add replicas beyond the wanted number.
func (t *Tracker) keepRepairs(image Image, plan *placement.Plan, candidates []placement.Candidate) {
	earlier := t.repairs
	t.repairs = nil
	if image.Replicated() || len(plan.Offers) > batchSize {
		return
	}
	byName := make(map[string]placement.Candidate, len(candidates))
	for _, c := range candidates {
		byName[c.Name] = c
	}
	for _, kept := range earlier {
		target, live := byName[kept.To]
		_, refused := t.refusals[kept.To]
		if !live || refused || kept.Displace && image.BeingEvicted() || target.Holding != placement.Lacks || offersTo(plan.Offers, kept.To) {
			continue
		}
		at := -1
		for i, other := range plan.Offers {
			replaceable := !offersTo(earlier, other.To) && (target.Durable || !byName[other.To].Durable)
			if replaceable && (at < 0 || byName[other.To].Zone == target.Zone) {
				at = i
			}
		}
		if at >= 0 {
			plan.Offers[at] = kept
		}
	}
	t.repairs = plan.Offers
}

func offersTo(offers []placement.Offer, peer string) bool {
	return slices.ContainsFunc(offers, func(o placement.Offer) bool { return o.To == peer })
}

// Skip stands in for Plan on a peer whose replica of a Replicated image is surplus, and that leaves planning to others.
func (t *Tracker) Skip() {
	*t = Tracker{HeldAtStart: t.HeldAtStart, pendingSince: t.pendingSince}
}

// restarting reports whether all the holders that have vanished seem to be part of a restart of the whole mesh.
func (t *Tracker) restarting(image Image) bool {
	return !slices.ContainsFunc(image.Vanished, func(v Vanished) bool {
		awaited := v.For < image.RepairDelay && v.mayReturn()
		expected := v.Cause == Unmet && t.HeldAtStart || v.Cause == Left && v.For < leaveGrace || v.Cause == Recounting
		return awaited && !expected
	})
}

// noteMoves restarts the wait for balancing when this image gets a new place. Changes elsewhere in the mesh do not.
func (t *Tracker) noteMoves(now time.Time, plan placement.Plan) {
	before := t.moves
	t.moves = nil
	if !plan.Balancing {
		return
	}
	t.moves = map[string]bool{}
	for _, offer := range plan.Offers {
		t.moves[offer.To] = true
		if !before[offer.To] {
			t.movesSince = now
		}
	}
}

func (t *Tracker) settlesAt(image Image) time.Time {
	return placement.SettlesAt(t.movesSince, image.RepairDelay).Add(image.Group.Delay)
}

// Schedule ends a review. It returns when the next one is due although nothing has changed, or the zero time
// if none is. troubled says that the peer has a reason of its own to look again, such as a failed download.
func (t *Tracker) Schedule(now time.Time, image Image, plan placement.Plan, troubled bool) time.Time {
	short := plan.Copies < plan.Goal || plan.Perishable || len(plan.Offers) > 0
	pending := troubled || plan.Copies > 0 && short || len(t.refusals) > 0
	if !pending {
		t.pendingSince = time.Time{}
	} else if t.pendingSince.IsZero() {
		t.pendingSince = now
	}
	if len(image.Holders) > manyHolders {
		t.restUntil = now.Add(time.Duration(len(image.Holders)) * restPerHolder)
	}

	times := []time.Time{t.offers.nextBatch}
	if pending {
		times = append(times, now.Add(placement.ReviewAfter(now.Sub(t.pendingSince))))
	}
	if t.moves != nil {
		times = append(times, t.settlesAt(image))
	}
	for _, vanished := range image.Vanished {
		times = append(times, now.Add(image.RepairDelay-vanished.For))
		if vanished.Cause == Left {
			times = append(times, now.Add(leaveGrace-vanished.For))
		}
		if vanished.Cause == Recounting {
			times = append(times, now.Add(RecountGrace-vanished.For))
		}
	}
	future := slices.DeleteFunc(times, func(at time.Time) bool { return !at.After(now) })
	if len(future) == 0 {
		return time.Time{}
	}
	return slices.MinFunc(future, time.Time.Compare)
}

// RestUntil returns the time before which the image should not be reviewed again, whatever changes.
func (t *Tracker) RestUntil() time.Time { return t.restUntil }

// refuse leaves a peer out of the plans for a while, which grows with how long the image has needed action.
func (t *Tracker) refuse(now time.Time, peer string, outright bool) {
	var pendingFor time.Duration
	if !t.pendingSince.IsZero() {
		pendingFor = now.Sub(t.pendingSince)
	}
	if t.refusals == nil {
		t.refusals = map[string]refusal{}
	}
	t.refusals[peer] = refusal{until: now.Add(placement.RefusalLife(pendingFor)), outright: outright}
}

// Touches reports whether the last plan may be wrong now that a peer has come, gone or changed.
// It is for peers without a replica: a change of a holder, live or not, always calls for a review.
func (t *Tracker) Touches(peer placement.Peer, live bool) bool {
	named := func(p placement.Peer) bool { return p.Name == peer.Name }
	switch {
	case !t.planned:
		return false
	case t.places == nil, t.waiting && live: // a new peer may be a vanished holder's replacement
		return true
	case slices.ContainsFunc(t.places, named):
		return true
	case offersTo(t.targets, peer.Name):
		return true
	case !live || peer.Draining:
		return false
	default:
		return slices.ContainsFunc(placement.Place(t.key, append(t.places, peer), len(t.places)), named)
	}
}
