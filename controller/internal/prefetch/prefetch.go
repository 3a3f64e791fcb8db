// Package prefetch has peers fetch the images that workloads use and that no kubelet is going to pull: those that ran
// before the install, those of idle workloads, and those that the mesh has lost. The peer gets the namespace's
// credential for that one fetch.
//
// A private image that the mesh already has is fetched once with each credential. That makes the peer record that the
// credential may read it, while the registry is still there to confirm that. It matters after a password is rotated.
package prefetch

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	// A namespace may use only half of the fetches, so that its slow registry cannot hold up the other namespaces.
	maxFetches             = 4
	maxFetchesPerNamespace = maxFetches / 2
	// initialDelay gives the peer that served a pull the time to complete the image by itself.
	initialDelay = 5 * time.Second
)

var backoff = loop.Backoff{Initial: 15 * time.Second, Max: 30 * time.Minute}

// Fetcher has a peer fetch an image. It is implemented by peers.Client, and in a fleet by member.Member.
type Fetcher interface {
	Fetch(ctx context.Context, request api.FetchRequest, holders []string) (api.FetchResult, error)
}

// Importer has a peer import an image from its node's runtime. It is implemented by peers.Client.
type Importer interface {
	Import(ctx context.Context, node string, request api.TakeRequest) (api.TakeResult, error)
}

// Secrets reads pull secrets. It is implemented by pullsecrets.Manager.
type Secrets interface {
	Credentials(ctx context.Context, namespace string, secrets []string, repository ref.Repository) []oci.Credential
}

// Usage finds the nodes that run an image. It is implemented by usage.Demands.
type Usage interface {
	RuntimeImages(context.Context, usage.Demand) []usage.RuntimeImage
}

// Prefetcher decides what to fetch, and fetches it in the background.
type Prefetcher struct {
	Fetcher  Fetcher
	Importer Importer
	Secrets  Secrets
	Usage    Usage
	Settings *settings.Store
	// Poll is notified whenever a fetch has ended.
	Poll loop.Signal
	Log  *slog.Logger

	workers sync.WaitGroup
	mu      sync.Mutex
	tasks   map[taskID]*task
	// private is the result of privateDemands at the last plan.
	private []usage.Demand
}

// taskID identifies an image and a credential. It has only a hash, so that no password stays in memory.
type taskID struct {
	image      string
	credential [sha256.Size]byte
}

func newTaskID(image string, credential oci.Credential) taskID {
	return taskID{image, sha256.Sum256(fmt.Appendf(nil, "%q%q", credential.Username, credential.Password))}
}

// task is the state of the fetches of one image with one credential.
type task struct {
	due       time.Time
	running   bool
	succeeded bool
	attempts  int
	problem   string
	// namespace is the one whose limit the fetch counts against while it is running.
	namespace string
}

// Plan starts the fetches that are due. It reports whether some image is still in its initial delay.
func (p *Prefetcher) Plan(ctx context.Context, demands []usage.Demand, inventory *peers.Inventory) (waiting bool) {
	pulling := map[string]bool{}
	for _, demand := range demands {
		if demand.Pulling {
			pulling[peers.ImageName(demand.Image)] = true
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.private = privateDemands(demands, inventory)
	started := map[string]bool{} // by image, since each is fetched with one credential at a time
	fetches := map[string]int{}  // by namespace
	for id, t := range p.tasks {
		if t.running {
			started[id.image] = true
			fetches[t.namespace]++
		}
	}
	wanted := map[taskID]bool{}
	for _, demand := range demands {
		name := peers.ImageName(demand.Image)
		row := inventory.Find(demand.Image)
		held := inventory.Holds(demand.Image)
		if held && !row.Private || !held && (pulling[name] || demand.OverCap) {
			continue
		}
		credentials := p.Secrets.Credentials(ctx, demand.Namespace, demand.Secrets, demand.Image.Repository)
		// An image that was imported from a runtime during an outage counts as private until an anonymous fetch shows otherwise.
		if len(credentials) == 0 && (!held || p.mayImport(demand)) {
			credentials = []oci.Credential{{}}
		}
		for _, credential := range credentials {
			id := newTaskID(name, credential)
			wanted[id] = true
			t := p.taskFor(id, held)
			switch {
			case t.running || t.succeeded && held:
			case time.Now().Before(t.due):
				waiting = waiting || t.attempts == 0
			case !started[name] && len(started) < maxFetches && fetches[demand.Namespace] < maxFetchesPerNamespace:
				started[name] = true
				fetches[demand.Namespace]++
				t.running = true
				t.namespace = demand.Namespace
				p.workers.Go(func() { p.run(ctx, t, demand, credential, row, demands) })
			}
		}
	}
	maps.DeleteFunc(p.tasks, func(id taskID, t *task) bool { return !wanted[id] && !t.running })
	return waiting
}

func (p *Prefetcher) taskFor(id taskID, held bool) *task {
	if p.tasks == nil {
		p.tasks = map[taskID]*task{}
	}
	if p.tasks[id] == nil {
		p.tasks[id] = &task{}
		if !held {
			p.tasks[id].due = time.Now().Add(initialDelay)
		}
	}
	return p.tasks[id]
}

// run makes one attempt at a task, and records the outcome.
func (p *Prefetcher) run(ctx context.Context, t *task, demand usage.Demand, credential oci.Credential, row *api.Image, all []usage.Demand) {
	defer p.Poll.Notify()
	err := p.fetch(ctx, demand, credential, row, all)
	log := p.Log.With("namespace", demand.Namespace, "image", peers.ImageName(demand.Image))
	if err == nil {
		log.Info("prefetched an image", "with_credential", !credential.Anonymous())
	} else if ctx.Err() == nil {
		log.Warn("cannot prefetch an image", "error", err)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	// A success backs off too: if it left the mesh without the image, it must not be repeated at once.
	*t = task{succeeded: err == nil, due: time.Now().Add(backoff.Delay(t.attempts)), attempts: t.attempts + 1}
	if err != nil {
		t.problem = peers.ErrorMessage(err)
	}
}

// fetch gets one image into the mesh. row is the mesh's entry for it, or nil.
func (p *Prefetcher) fetch(ctx context.Context, demand usage.Demand, credential oci.Credential, row *api.Image, all []usage.Demand) error {
	var holders []string
	if row != nil {
		holders = row.Holders
	}
	held := len(holders) > 0
	if !held {
		holders = p.importFromRuntimes(ctx, demand, credential, all)
	}
	request := api.FetchRequest{Username: credential.Username, Password: credential.Password}
	if demand.Running && !held {
		// The pods that replace this one will pull by tag. It has most likely not moved, so one fetch caches both tag and digest.
		request.Image = peers.ImageName(ref.Image{Repository: demand.Image.Repository, Tag: demand.Image.Tag})
		if result, err := p.Fetcher.Fetch(ctx, request, holders); err == nil && result.Digest == demand.Image.Digest.String() {
			return nil
		}
	}
	request.Image = peers.ImageName(demand.Image)
	_, err := p.Fetcher.Fetch(ctx, request, holders)
	if err != nil && held {
		// The registry may have deleted the image and still accept the credential. An import can then record the access.
		p.importFromRuntimes(ctx, demand, credential, all)
	}
	return err
}

// Problems returns why the last fetch failed, by the name of the image.
func (p *Prefetcher) Problems() map[string]string {
	p.mu.Lock()
	defer p.mu.Unlock()
	problems := map[string]string{}
	for id, t := range p.tasks {
		if t.problem != "" {
			problems[id.image] = max(problems[id.image], t.problem) // so that the choice does not depend on the map's order
		}
	}
	return problems
}

// Wait returns when every fetch has ended; they end with the context of their Plan.
func (p *Prefetcher) Wait() { p.workers.Wait() }
