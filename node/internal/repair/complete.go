package repair

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/access"
	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

const (
	// Slow registries may hold only so many workers, so that repair and other registries go on.
	maxCompleting, maxCompletingEach = 4, 3
	// A pulled image that only its caller's login can fetch pushes older ones out after this many failures for lack of room.
	patientFailures = 3
	awaitInterval   = 100 * time.Millisecond
	// absenceRecheck is how often a pull may have a holder ask again for what the registry lacked.
	absenceRecheck = time.Hour
)

// errExtras marks a failure that leaves the kept platforms complete.
var errExtras = errors.New("content that was pulled for other platforms")

// rejected reports whether the registry refused the credential.
func rejected(err error) bool { return access.Classify(oci.StatusOf(err)) == access.Refused }

func noRoom(err error) bool { return errors.Is(err, store.ErrNoRoom) || errors.Is(err, store.ErrDisk) }

// Complete fetches, in the background, what a pull has left out: skipped layers and other platforms.
func (e *Engine) Complete(id inventory.ID, logins []origin.Login) {
	e.jobs.add(id, request{logins: logins})
}

// Await completes an image and returns once the mesh has a whole copy.
func (e *Engine) Await(ctx context.Context, id inventory.ID, logins []origin.Login) error {
	err := e.complete(ctx, job{id: id, request: request{logins: logins, awaited: true}})
	if err == nil {
		return nil
	}
	if rejected(err) {
		logins = nil
	}
	e.Complete(id, logins)
	if errors.Is(err, errExtras) {
		return nil
	}
	if !noRoom(err) {
		return err
	}
	// Another peer may take it, or room be made.
	for {
		select {
		case <-time.After(awaitInterval):
		case <-ctx.Done():
			return err
		}
		image := e.Inventory.Ledger.Image(id.Repo, id.Digest)
		if image != nil && e.Inventory.Assess(id.Repo, image).Whole {
			return nil
		}
		if slices.ContainsFunc(e.Findings(0), func(f Finding) bool { return f.ID == id && f.Condition == NoRoom }) {
			return err
		}
	}
}

func (e *Engine) work(ctx context.Context) {
	for {
		j, ok := e.jobs.take(ctx)
		if !ok {
			return
		}
		err := e.complete(ctx, j)
		if ctx.Err() != nil {
			return
		}
		if err != nil && j.failures == 0 {
			e.Log.Warn("cannot complete an image yet", "image", j.id.String(), "error", err)
		}
		e.jobs.finish(j.id, err)
		e.Review(j.id)
	}
}

// complete fetches what this peer's replica lacks, if the mesh needs that replica.
func (e *Engine) complete(ctx context.Context, j job) error {
	inv := e.Inventory
	defer inv.Use(j.id)()
	image := inv.Ledger.Image(j.id.Repo, j.id.Digest)
	if image == nil {
		return nil
	}
	standing := inv.Assess(j.id.Repo, image)
	if standing.Unwanted {
		return nil
	}
	want, err := e.wantFor(j, image)
	if err != nil {
		return err
	}
	if before, due := absencesDue(j, standing); due {
		e.recheckAbsences(ctx, image, want, before)
		image = cmp.Or(inv.Ledger.Image(j.id.Repo, j.id.Digest), image)
		standing = inv.Assess(j.id.Repo, image)
	}
	stored := standing.Contents.Known && inv.HasAll(standing.Contents.Items())
	if !stored && !worthFetching(j, standing) {
		return nil
	}
	inv.Claim(j.id)
	if stored && standing.Own.Covers(standing.Contents.Marks()) {
		return nil
	}
	if err := e.fillReplica(ctx, want, standing.Contents.Platforms); err != nil {
		return err
	}
	e.Metrics.Copies.Inc()
	return nil
}

// worthFetching reports whether the mesh needs this peer to fetch the rest of an image.
func worthFetching(j job, standing inventory.Standing) bool {
	firstTry := j.failures == 0
	switch {
	case j.offered:
		return true
	case !standing.Own.Present:
		return false
	case !standing.Whole:
		return true
	case !standing.Complete:
		return firstTry || standing.Keeps
	default:
		// After a failure, the holders offer the missing replicas to other peers.
		return firstTry && standing.Plan.Copies < standing.Plan.Goal
	}
}

// absencesDue reports whether the job should ask again for what the registry lacked, if that was last checked before a time.
func absencesDue(j job, standing inventory.Standing) (before time.Time, due bool) {
	if j.awaited {
		return time.Now(), true
	}
	pulledHere := j.logins != nil
	return time.Now().Add(-absenceRecheck), pulledHere && standing.Keeps
}

func (e *Engine) wantFor(j job, image *record.Image) (fetch.Want, error) {
	repo, err := ref.ParseRepository(j.id.Repo)
	if err != nil {
		return fetch.Want{}, err
	}
	want := fetch.Want{
		Repo: repo, Image: j.id.Digest, Public: image.Visibility == record.Public,
		Logins: j.logins, Background: true, Displace: j.displace,
	}
	if want.Logins == nil {
		want.Logins = e.Origin.Logins(repo, oci.Credential{})
	}
	if !want.Public && slices.ContainsFunc(want.Logins, origin.Login.Lent) && j.failures >= patientFailures {
		want.Displace = true
	}
	return want, nil
}

// fillReplica fetches each platform and then the extras. One that fails does not keep the others from being fetched.
func (e *Engine) fillReplica(ctx context.Context, want fetch.Want, platforms []string) error {
	var failures []error
	for _, platform := range platforms {
		err := e.fill(ctx, want, platformItems(platform))
		e.Inventory.Claim(imageOf(want))
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", platform, err))
		}
		if rejected(err) {
			// The registry would reject the credential for every other platform too, and may count each try.
			want.Logins = []origin.Login{{}}
		}
	}
	err := e.fill(ctx, want, e.extraItems)
	e.Inventory.Claim(imageOf(want))
	if err != nil {
		failures = append(failures, fmt.Errorf("%w: %w", errExtras, err))
	}
	// The queue must hear of a rejection, whichever platform met it.
	if at := slices.IndexFunc(failures, rejected); at >= 0 {
		return failures[at]
	}
	return cmp.Or(failures...)
}
