// Package imageset reconciles ImageSets: it gets their images into the mesh, pre-pulls them, and writes their status.
//
// It resolves each name to a digest, with the set's own credentials, and writes that into the status. From there the
// digest is a demand like any other: package usage charges it to the namespace's cap, pins pins it, and prefetch
// fetches it again if it is lost. So a new leader loses nothing, and a deleted set needs no finalizer.
package imageset

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/queue"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const (
	// debounce lets a burst of changes, such as a thousand pods starting, cost one write of the status.
	debounce    = 250 * time.Millisecond
	passTimeout = 2 * time.Minute
)

// Queue has the namespaces whose sets wait to be reconciled. It works by namespace because the sets in one share its cap.
type Queue struct{ namespaces queue.Queue }

// NewQueue returns a Queue, which must be closed.
func NewQueue() Queue { return Queue{queue.New(loop.Backoff{Initial: debounce, Max: time.Minute})} }

// Changed queues the sets of a namespace.
func (q Queue) Changed(namespace string) { q.namespaces.AddAfter(namespace, debounce) }

// Close shuts the queue down.
func (q Queue) Close() { q.namespaces.ShutDown() }

// Fetcher has a peer fetch an image. It is implemented by peers.Client.
type Fetcher interface {
	Fetch(ctx context.Context, request api.FetchRequest, holders []string) (api.FetchResult, error)
}

// Usage says what a namespace's cap allows. It is implemented by usage.Demands.
type Usage interface {
	Of(context.Context, *corev1.Namespace) *usage.Allowance
}

// Secrets reads a set's pull secrets. It is implemented by pullsecrets.Manager.
type Secrets interface {
	ImageSetCredentials(context.Context, *v1alpha1.ImageSet, ref.Repository) []oci.Credential
}

// Placer adds the state of a set's placement to its next status. It is implemented by hub.Hub and hub.Disabled.
type Placer interface {
	Place(set *v1alpha1.ImageSet, before *v1alpha1.ImageSetStatus)
}

// HubImporter gets an image of a set that a hub has placed in this cluster. It is implemented by member.Member.
type HubImporter interface {
	ImportFromHub(context.Context, ref.Image) error
}

// Config has the dependencies of a Reconciler.
type Config struct {
	Queue Queue
	// Client reads from the cache.
	Client    client.Client
	Settings  *settings.Store
	Inventory *peers.LatestInventory
	Usage     Usage
	Secrets   Secrets
	Fetcher   Fetcher
	Placer    Placer
	// Hub is nil unless this cluster is a member of a fleet.
	Hub HubImporter
	// Poll is notified when the mesh has got an image that the inventory does not list yet.
	Poll   loop.Signal
	Events events.EventRecorder
	Log    *slog.Logger
}

// Reconciler is run by the leader only.
type Reconciler struct {
	config   Config
	resolver *resolver

	mu sync.Mutex
	// states is by namespace. The queue gives a namespace to one worker at a time, so a setState needs no lock.
	states map[string]map[types.UID]*setState
}

// setState is what is remembered about one set between passes. None of it has to survive a restart.
type setState struct {
	// lookups is by image name.
	lookups map[string]*lookup
	// generation is the last one seen, and changedAt is when that or the pre-pull DaemonSet last changed.
	generation int64
	changedAt  time.Time
	// podsMissingSince is since when some selected node has had no pre-pull pod.
	podsMissingSince time.Time
	// writeErr is why the DaemonSet could not be written. It is not tried again before retryAt.
	writeErr error
	retryAt  time.Time
}

// New returns a Reconciler that does nothing until it is run.
func New(config Config) *Reconciler {
	return &Reconciler{config: config, resolver: newResolver(config.Fetcher, config.Queue), states: map[string]map[types.UID]*setState{}}
}

// InventoryChanged queues every namespace that is known to have a set.
func (r *Reconciler) InventoryChanged() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for namespace := range r.states {
		r.config.Queue.namespaces.Add(namespace)
	}
}

// Run works until ctx ends. It must not start before the caches have synced.
func (r *Reconciler) Run(ctx context.Context) error {
	queue.Process(ctx, r.config.Queue.namespaces, r.config.Log.With("controller", "imageset"), "namespace", r.reconcileNamespace)
	r.resolver.workers.Wait()
	return nil
}

func (r *Reconciler) reconcileNamespace(ctx context.Context, name string) error {
	var list v1alpha1.ImageSetList
	if err := r.config.Client.List(ctx, &list, client.InNamespace(name)); err != nil {
		return err
	}
	states := r.syncStates(name, list.Items)
	inventory := r.config.Inventory.Load()
	if len(list.Items) == 0 || inventory == nil {
		return nil // the first poll queues the namespace again
	}
	var namespace corev1.Namespace
	if err := r.config.Client.Get(ctx, client.ObjectKey{Name: name}, &namespace); err != nil {
		return err
	}
	allowance := r.config.Usage.Of(ctx, &namespace)
	var failures []error
	for i := range list.Items {
		if set := &list.Items[i]; set.DeletionTimestamp == nil {
			p := pass{&r.config, r.resolver, set, states[set.UID], r.config.Settings.Get(), inventory, allowance, time.Now()}
			if err := p.reconcile(ctx); err != nil {
				failures = append(failures, fmt.Errorf("%s: %w", set.Name, err))
			}
		}
	}
	return errors.Join(failures...)
}

// syncStates returns the states of a namespace's sets. It forgets the sets that are gone, and cancels their lookups.
func (r *Reconciler) syncStates(namespace string, sets []v1alpha1.ImageSet) map[types.UID]*setState {
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.states[namespace]
	current := map[types.UID]*setState{}
	for i := range sets {
		current[sets[i].UID] = cmp.Or(before[sets[i].UID], &setState{})
	}
	for uid, state := range before {
		if current[uid] == nil {
			r.resolver.cancel(state.lookups)
		}
	}
	r.states[namespace] = current
	if len(current) == 0 {
		delete(r.states, namespace)
	}
	return current
}

// pass reconciles one set once, against one snapshot of the settings and the mesh.
type pass struct {
	config    *Config
	resolver  *resolver
	set       *v1alpha1.ImageSet
	state     *setState
	settings  *settings.Settings
	inventory *peers.Inventory
	allowance *usage.Allowance
	now       time.Time
}

func (p *pass) reconcile(ctx context.Context) error {
	if p.state.generation != p.set.Generation {
		p.state.generation = p.set.Generation
		p.state.changedAt = p.now
		p.state.retryAt = time.Time{}
	}
	entries := p.entries(ctx) // the lookups that it starts outlive this pass, so they must not get its timeout
	ctx, cancel := context.WithTimeout(ctx, passTimeout)
	defer cancel()
	prePull, prePullErr := p.prePull(ctx, entries)

	before := p.set.Status
	p.set.Status = nextStatus(p.set, entries, prePull, p.inventory.Stale, p.now)
	p.config.Placer.Place(p.set, &before)
	if equality.Semantic.DeepEqual(before, p.set.Status) {
		return prePullErr
	}
	switch err := p.config.Client.Status().Update(ctx, p.set); {
	case apierrors.IsConflict(err) || apierrors.IsNotFound(err):
		// The set has changed since it was read, and that change queues it again.
	case err != nil:
		return errors.Join(prePullErr, err)
	default:
		for _, e := range eventsFor(&before, &p.set.Status) {
			p.config.Events.Eventf(p.set, nil, e.kind, e.reason, "Keep", "%.900s", e.message)
		}
	}
	return prePullErr
}

func (p *pass) requeueAt(when time.Time) {
	p.config.Queue.namespaces.AddAfter(p.set.Namespace, max(when.Sub(p.now), debounce))
}
