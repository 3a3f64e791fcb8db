package repair

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
	"github.com/kuik-mesh/kuik-mesh/oci"
)

// calmReview is the longest that any image goes without a review.
const calmReview = 10 * time.Minute

// Condition is what is wrong with an image.
type Condition uint8

// The conditions.
const (
	Sound      Condition = iota
	Short                // it has fewer copies than wanted
	NoRoom               // it is short, and no peer can take a copy
	Lost                 // it had complete copies, and none is live
	Unwhole              // no peer has managed to fetch all of it
	Perishable           // no durable peer has a copy, or room for one
)

// state is what the engine remembers of an image between reviews.
type state struct {
	next      time.Time
	busySince time.Time // since when it has needed something
	condition Condition
	since     time.Time // of that condition
	pinned    bool
	unwanted  bool
	refusals  map[string]refusal
	// missingPlatforms are the kept platforms that the image's source lacks.
	missingPlatforms []string
}

type refusal struct {
	until time.Time
	// outright means that displacing would not help.
	outright bool
}

func (e *Engine) review(ctx context.Context, ids map[inventory.ID]struct{}, workers *sync.WaitGroup) {
	offers := map[string][]offer{}
	for id := range ids {
		if ctx.Err() != nil {
			return
		}
		standing, relevant := e.assess(id)
		if !relevant {
			e.mu.Lock()
			delete(e.states, id)
			e.mu.Unlock()
			continue
		}
		e.applyRefusals(&standing)
		e.remember(standing)
		if standing.Unwanted {
			continue
		}
		// A pull under way asks for completion itself, and brings its login.
		if e.lacksSomething(standing) && !e.Inventory.InUse(id) {
			e.jobs.add(id, request{})
		}
		if e.sends(standing) {
			e.keepPinFresh(standing)
			for _, o := range standing.Plan.Offers {
				offers[o.To] = append(offers[o.To], newOffer(standing, o))
			}
		}
	}
	for peer, all := range offers {
		e.send(ctx, peer, all, workers)
	}
}

// lacksSomething reports whether the mesh relies on this peer for a copy that is not whole.
func (e *Engine) lacksSomething(standing inventory.Standing) bool {
	return standing.Own.Present && (standing.Plan.Copies == 0 || standing.Keeps) && !standing.Own.Covers(standing.Contents.Marks())
}

// assess first makes this peer's claim true. An image is relevant to its holders and its keepers.
func (e *Engine) assess(id inventory.ID) (_ inventory.Standing, relevant bool) {
	inv := e.Inventory
	if inv.Recheck(id) {
		e.jobs.add(id, request{})
	}
	image := inv.Ledger.Image(id.Repo, id.Digest)
	if image == nil {
		return inventory.Standing{}, false
	}
	standing := inv.Assess(id.Repo, image)
	e.Space.Note(standing)
	return standing, standing.Own.Present || inv.Ledger.Keeps(id.Repo)
}

func (e *Engine) applyRefusals(standing *inventory.Standing) {
	refusals := map[string]refusal{}
	e.mu.Lock()
	if s := e.states[standing.ID]; s != nil {
		maps.DeleteFunc(s.refusals, func(_ string, r refusal) bool { return time.Now().After(r.until) })
		maps.Copy(refusals, s.refusals)
	}
	e.mu.Unlock()
	if e.jobs.failure(standing.ID) != nil {
		refusals[e.Inventory.Mesh.Name()] = refusal{outright: true}
	}
	if len(refusals) == 0 {
		return
	}
	for i, candidate := range standing.Situation.Live {
		if r, refused := refusals[candidate.Name]; refused {
			standing.Situation.Live[i].Refused(r.outright)
		}
	}
	standing.Plan = placement.Repair(standing.Situation)
}

// sends reports whether this peer is the one to make an image's offers.
func (e *Engine) sends(standing inventory.Standing) bool {
	if standing.Plan.Copies == 0 {
		// An image that does not fit here is handed to others, who fetch it themselves.
		return standing.Own.Present && noRoom(e.jobs.failure(standing.ID))
	}
	view := e.Inventory.Mesh.View()
	return standing.Plan.Sender(func(name string) bool { return view.Member(name).Responsive() }) == e.Inventory.Mesh.Name()
}

// keepPinFresh counts a pin as use, so that an image does not expire the moment it is unpinned.
func (e *Engine) keepPinFresh(standing inventory.Standing) {
	image := standing.Image
	if standing.Demand.Pinned() && (image.Tombstoned() || time.Since(image.LastUsed.Time()) >= e.pinRenewal()) {
		e.Inventory.Ledger.Write(record.Entry{Repo: standing.ID.Repo, Image: image.Used(time.Now())})
	}
}

func (e *Engine) pinRenewal() time.Duration { return e.Inventory.Expiry / 16 }

func (e *Engine) conditionOf(standing inventory.Standing) Condition {
	plan := standing.Plan
	failure := e.jobs.failure(standing.ID)
	switch {
	case standing.Unwanted:
		return Sound
	case plan.Copies == 0 && slices.ContainsFunc(standing.Image.Claims, func(c record.Claim) bool { return c.Platforms != "" }):
		return Lost
	case noRoom(failure) && plan.Copies < plan.Goal && len(plan.Offers) == 0:
		return NoRoom
	case failure != nil && !standing.Whole:
		return Unwhole
	case failure != nil && !standing.Complete && oci.StatusOf(failure) != http.StatusNotFound:
		// Extras that no peer has and the registry has deleted are not reported, since nothing would cure that.
		return Unwhole
	case plan.Perishable && plan.Copies >= plan.Goal:
		return Perishable
	case plan.Copies == 0 || plan.Copies >= plan.Goal:
		return Sound
	case len(plan.Offers) == 0 && !plan.Waiting:
		return NoRoom
	default:
		return Short
	}
}

func (e *Engine) remember(standing inventory.Standing) {
	now, plan, condition, lacking := time.Now(), standing.Plan, e.conditionOf(standing), e.lacksSomething(standing)
	e.mu.Lock()
	defer e.mu.Unlock()
	s := e.states[standing.ID]
	if s == nil {
		s = &state{}
		e.states[standing.ID] = s
	}
	if (s.condition == Sound) != (condition == Sound) {
		s.since = now
	}
	s.condition, s.pinned, s.unwanted = condition, standing.Demand.Pinned(), standing.Unwanted && standing.Own.Present
	s.missingPlatforms = nil
	if !standing.Unwanted {
		s.missingPlatforms = standing.Image.MissingPlatforms(standing.Contents.Platforms)
	}

	if s.unwanted {
		signal(e.lapsed)
	}
	e.schedule(s, now.Add(calmReview))
	by := func(t time.Time) {
		if t.After(now) && t.Before(s.next) {
			e.schedule(s, t)
		}
	}
	if by(standing.Image.LastUsed.Time().Add(e.Inventory.Expiry)); s.pinned {
		by(now.Add(e.pinRenewal()))
	}
	if plan.Unbalanced {
		by(standing.SettlesAt)
	}
	for _, v := range standing.Situation.Vanished {
		by(now.Add(standing.Situation.RepairDelay - v.For))
	}
	if standing.Unwanted || condition == Sound && !lacking && (len(plan.Offers) == 0 || plan.Copies == 0) && len(s.refusals) == 0 {
		s.busySince = time.Time{}
		return
	}
	if s.busySince.IsZero() {
		s.busySince = now
	}
	by(now.Add(placement.ReviewAfter(now.Sub(s.busySince))))
}

// Finding is an image that has been in a bad condition for a while.
type Finding struct {
	ID        inventory.ID
	Condition Condition
	Pinned    bool
	// Cause is why this peer could not fetch it, if it has tried.
	Cause error
}

// Findings covers the images that this peer holds or keeps the records of. It hides the
// moments that a new image is short while its copies are being made.
func (e *Engine) Findings(blip time.Duration) []Finding {
	var findings []Finding
	e.mu.Lock()
	for id, s := range e.states {
		if s.condition != Sound && (s.condition != Short || time.Since(s.since) >= blip) {
			findings = append(findings, Finding{ID: id, Condition: s.condition, Pinned: s.pinned})
		}
	}
	e.mu.Unlock()
	for i := range findings {
		findings[i].Cause = e.jobs.failure(findings[i].ID)
	}
	slices.SortFunc(findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.ID.Repo, b.ID.Repo), cmp.Compare(a.ID.Digest, b.ID.Digest))
	})
	return findings
}

// MissingPlatforms returns, for the images that this peer holds or keeps the records of, the kept platforms that their source lacks.
func (e *Engine) MissingPlatforms() map[inventory.ID][]string {
	e.mu.Lock()
	defer e.mu.Unlock()
	missing := map[inventory.ID][]string{}
	for id, s := range e.states {
		if len(s.missingPlatforms) > 0 {
			missing[id] = s.missingPlatforms
		}
	}
	return missing
}

// Failing reports whether this peer's last try at completing an image failed.
func (e *Engine) Failing(id inventory.ID) bool { return e.jobs.failure(id) != nil }
