package replication

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/internal/planner"
	"github.com/kuik-mesh/kuik-mesh/node/internal/download"
	"github.com/kuik-mesh/kuik-mesh/node/internal/ingest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/registries"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/pacing"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

const (
	// A private image that only this peer has a credential for evicts older images after this many failures.
	failuresBeforeDisplacing = 3
	awaitInterval            = 100 * time.Millisecond
	// absenceRecheck is how often a pull may have a holder ask again for what the registry lacked.
	absenceRecheck = time.Hour
)

var (
	// errExtras marks a failure that leaves the kept platforms complete.
	errExtras = errors.New("content that was pulled for other platforms")
	// errBeingEvicted marks a failure after which the incomplete replica is not worth keeping.
	errBeingEvicted = errors.New("other peers have evicted it")
)

func isRejection(err error) bool { return registries.KindOf(err) == registries.Rejected }

func isNoRoom(err error) bool {
	return errors.Is(err, store.ErrNoRoom) || errors.Is(err, store.ErrDisk)
}

// Complete fetches, in the background, what a pull has left out: skipped layers and other platforms.
func (r *Replicator) Complete(id record.ImageID, credentials []registries.Credential) {
	r.jobs.add(id, task{credentials: credentials})
}

// Await completes an image, and returns once some peer has it for every kept platform.
func (r *Replicator) Await(ctx context.Context, id record.ImageID, credentials []registries.Credential) error {
	err := r.complete(ctx, job{id: id, task: task{credentials: credentials, awaited: true}})
	if err == nil {
		return nil
	}
	if isRejection(err) {
		credentials = nil
	}
	r.Complete(id, credentials)
	if errors.Is(err, errExtras) {
		return nil
	}
	// If it does not fit here, another peer may take it, or room may be made.
	// With too many downloads under way, the queued job tries again.
	for isNoRoom(err) || errors.Is(err, download.ErrTooManyDownloads) {
		if !loop.Sleep(ctx, awaitInterval) {
			return err
		}
		if image := r.cfg.Records.Image(id); image != nil && r.cfg.Assessor.Assess(id.Repo, image).AllPlatforms {
			return nil
		}
		if slices.ContainsFunc(r.Findings(0), func(f Finding) bool { return f.ID == id && f.Condition == NoRoom }) {
			break
		}
	}
	return err
}

func (r *Replicator) runJobs(ctx context.Context) {
	for {
		j, ok := r.jobs.next(ctx)
		if !ok {
			return
		}
		err := r.complete(ctx, j)
		if ctx.Err() != nil {
			return
		}
		if err != nil && j.failures == 0 && !errors.Is(err, errBeingEvicted) {
			r.cfg.Log.Warn("cannot complete an image yet", "image", j.id.String(), "error", err)
		}
		if errors.Is(err, errBeingEvicted) {
			// With an incomplete replica, this peer would fetch the image from upstream once the others have evicted it.
			r.cfg.Replicas.Remove([]record.ImageID{j.id}, nil)
		}
		r.jobs.finish(j.id, err)
		r.cfg.Changes.Add(j.id)
	}
}

// complete fetches what this peer's replica lacks, if the mesh needs that replica.
func (r *Replicator) complete(ctx context.Context, j job) error {
	done := r.cfg.Replicas.Use(j.id)
	defer done()
	image := r.cfg.Records.Image(j.id)
	if image == nil {
		return nil
	}
	state := r.cfg.Assessor.Assess(j.id.Repo, image)
	if state.Unwanted {
		return nil
	}
	from, err := r.sourceFor(j, state)
	if err != nil {
		return err
	}
	if before, due := absencesDue(j.task, state); due && len(image.Absences) > 0 {
		from.recheckAbsences(ctx, image, before)
		state = r.cfg.Assessor.Assess(j.id.Repo, image.Merge(r.cfg.Records.Image(j.id)))
	}
	stored := state.Contents.Known && r.cfg.Replicas.Has(state.Contents.Items()...)
	if !stored && !worthFetching(j, state) {
		return nil
	}
	r.cfg.Replicas.MarkPresent(j.id)
	if j.task.offered && !image.Lists(r.cfg.Mesh.Name()) {
		r.cfg.Records.Resend(j.id.Key()) // the mesh counts on this replica, so the record must list it
	}
	if stored && state.Own.Covers(state.Contents.Marks()...) {
		return nil
	}
	err = r.fetchReplica(ctx, j.id, from, state.Contents.Platforms)
	if err != nil && from.peersOnly && !state.Own.CoversAny() {
		return fmt.Errorf("%w: %w", errBeingEvicted, err)
	}
	if err != nil {
		return err
	}
	r.cfg.Metrics.Copies.Inc()
	return nil
}

// worthFetching reports whether the mesh needs this peer to fetch the rest of an image.
func worthFetching(j job, state replica.State) bool {
	firstTry := j.failures == 0
	switch {
	case j.task.offered:
		return !planner.Outdated(state.Situation, j.task.replicas)
	case !state.Own.Present:
		return false
	case !state.AllPlatforms:
		return true
	case !state.Complete:
		return firstTry || state.OwnWanted
	default:
		// After a failure, the holders offer the missing replicas to other peers.
		return firstTry && state.Plan.Copies < state.Plan.Goal
	}
}

// absencesDue reports whether a task should ask again for the items that the registry lacked when last asked before a time.
func absencesDue(t task, state replica.State) (before time.Time, due bool) {
	if t.awaited {
		return time.Now(), true
	}
	pulledHere := t.credentials != nil
	return time.Now().Add(-absenceRecheck), pulledHere && state.OwnWanted
}

func (r *Replicator) sourceFor(j job, state replica.State) (source, error) {
	repo, err := ref.ParseRepository(j.id.Repo)
	if err != nil {
		return source{}, err
	}
	from := source{cfg: &r.cfg, repo: repo, credentials: j.task.credentials, displace: j.task.displace}
	if from.credentials == nil {
		from.peersOnly = state.Situation.BeingEvicted() && !j.task.awaited
		from.credentials = r.cfg.Registries.Credentials(repo, oci.Credential{})
	}
	onlyThisPeerCanFetch := state.Image.Visibility != record.Public && slices.ContainsFunc(from.credentials, registries.Credential.FromCaller)
	if onlyThisPeerCanFetch && j.failures >= failuresBeforeDisplacing {
		from.displace = true
	}
	return from, nil
}

// fetchReplica fetches each platform and then the extras. One that fails does not keep the others from being fetched.
func (r *Replicator) fetchReplica(ctx context.Context, id record.ImageID, from source, platforms []string) error {
	var failures []error
	walk := func(selector ingest.Selector) error {
		err := ingest.Walk(ctx, r.cfg.Ingester.Shared(id), from, selector, pacing.BlobsAtOnce)
		r.cfg.Replicas.MarkPresent(id)
		if isRejection(err) {
			// The registry would reject the credentials for the rest too, and may count each try.
			from.credentials = registries.AnonymousOnly()
		}
		return err
	}
	for _, platform := range platforms {
		if err := walk(ingest.Platforms(platform)); err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", platform, err))
		}
	}
	extras := func(image *record.Image) ([]record.Item, bool) { return r.cfg.Assessor.Contents(image).Extras, true }
	if err := walk(extras); err != nil && len(failures) == 0 {
		return fmt.Errorf("%w: %w", errExtras, err)
	}
	// The queue must hear of a rejection, whichever platform met it.
	if at := slices.IndexFunc(failures, isRejection); at >= 0 {
		return failures[at]
	}
	return cmp.Or(failures...)
}
