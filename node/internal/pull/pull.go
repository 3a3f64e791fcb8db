// Package pull answers runtimes. It decides what a name means and who may read
// it: by upstream's word while upstream answers, and by the records otherwise.
package pull

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/access"
	"github.com/kuik-mesh/kuik-mesh/node/internal/fetch"
	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/origin"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/repair"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Config is what a Puller works with.
type Config struct {
	Inventory *inventory.Inventory
	Origin    *origin.Origin
	Fetcher   *fetch.Fetcher
	Repair    *repair.Engine
	// TagTTL is how long a tag may be served without asking upstream.
	TagTTL time.Duration
	// Content opens what the node's runtime has stored. It is nil unless the operator allows that.
	Content func(digest.Digest) (fs.File, error)
	// Asked is told of the registries for which the runtime uses this peer as its mirror.
	Asked   func(registry string)
	Metrics *metrics.Metrics
	Log     *slog.Logger
}

// Puller is the pull endpoint's backend.
type Puller struct {
	Config
	tracker *tracker

	mu        sync.Mutex
	inquiries int
	ctx       context.Context
	stop      context.CancelFunc
	workers   sync.WaitGroup
}

// New returns a Puller, which must be closed.
func New(cfg Config) *Puller {
	p := &Puller{Config: cfg}
	p.tracker = newTracker(&p.Config)
	p.ctx, p.stop = context.WithCancel(context.Background())
	p.workers.Go(func() { p.tracker.run(p.ctx) })
	return p
}

// Close abandons the questions to upstream.
func (p *Puller) Close() {
	p.mu.Lock()
	p.stop()
	p.mu.Unlock()
	p.workers.Wait()
}

// mayRead applies the access rules to a cached image, given what became of each of the caller's logins.
func (p *Puller) mayRead(repo ref.Repository, image *record.Image, outcome origin.Outcome) bool {
	if p.Inventory.Unwanted(repo.String(), image) || blocked(outcome) {
		return false
	}
	public := image.Visibility == record.Public
	for _, failure := range outcome.Failures {
		if access.MayRead(failure.Answer(), public, !public && p.grant(repo, failure.Login).Valid()) {
			return true
		}
	}
	return false
}

func blocked(outcome origin.Outcome) bool {
	return access.Classify(oci.StatusOf(outcome.Err)) == access.Blocked
}

// inOutage is what the caller's logins would come to if upstream were down.
func inOutage(logins []origin.Login) origin.Outcome {
	return origin.Unanswered(logins, http.ErrHandlerTimeout)
}

// refusal explains an answer that the mesh could not stand in for.
func refusal(repo ref.Repository, outcome origin.Outcome) error {
	status := oci.StatusOf(outcome.Err)
	if told, ok := errors.AsType[*oci.Error](outcome.Refusal); ok && (status == 0 || status >= http.StatusInternalServerError) {
		explained := *told
		explained.Message = outcome.Err.Error()
		if !strings.Contains(explained.Message, told.Message) {
			explained.Message += "; " + told.Message
		}
		return &explained
	}
	if status != 0 {
		return outcome.Err
	}
	// The same words whether or not a private copy exists, so that they reveal nothing.
	return oci.Errorf(http.StatusServiceUnavailable, "UNAVAILABLE",
		"%v, and the mesh has no copy of this from %s that this caller may read; a private image needs a login that the registry has accepted before", outcome.Err, repo)
}

// want asks for an item of an image. image is nil for content that no record lists.
func (p *Puller) want(repo ref.Repository, image *record.Image, item record.Item, logins []origin.Login) fetch.Want {
	want := fetch.Want{Repo: repo, Item: item, Logins: logins}
	if image != nil {
		want.Image, want.Public, want.Hints = image.Root.Digest, image.Visibility == record.Public, p.Inventory.Hints(image)
		want.Before = image.Before(item.Digest)
	}
	return want
}

// loginsFor orders the logins for the rest of a pull: the one that worked first, and for a public image none as the last resort.
func loginsFor(image *record.Image, all []origin.Login, outcome origin.Outcome) []origin.Login {
	logins := all
	if outcome.Err == nil {
		logins = all[max(slices.Index(all, outcome.Accepted), 0):]
	}
	if image != nil && image.Visibility == record.Public && !logins[len(logins)-1].Anonymous() {
		logins = append(logins[:len(logins):len(logins)], origin.Login{})
	}
	return logins
}
