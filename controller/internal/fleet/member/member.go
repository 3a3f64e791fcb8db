// Package member is a member's side of a fleet: it joins the hub, follows its orders, reports to it, and imports the
// placed images into its own mesh.
//
// It only ever dials out. While the hub is unreachable, or after the hub has refused it, it leaves its copies as they are.
package member

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/bootstrap"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fleet/copies"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

const callTimeout = 15 * time.Second

var backoff = loop.Backoff{Initial: 250 * time.Millisecond, Max: 5 * time.Second}

// Options are the operator's choices.
type Options struct {
	// Release has the controller's namespace, and the prefix of the names of its objects.
	Release client.ObjectKey
	// Hub is HOST:PORT.
	Hub, Name, Version string
	Labels             map[string]string
	Mode               v1alpha1.Mode
	Limits             Limits
	Log                *slog.Logger
}

// Mesh is the member's own peers. It is implemented by peers.Client.
type Mesh interface {
	Status(context.Context) (api.Status, error)
	Fetch(ctx context.Context, request api.FetchRequest, holders []string) (api.FetchResult, error)
	ImportParts(ctx context.Context, adoption api.Adoption, supply func(api.Part, io.Writer) error) error
}

// Secrets reads a set's pull secrets. It is implemented by pullsecrets.Manager.
type Secrets interface {
	ImageSetCredentials(context.Context, *v1alpha1.ImageSet, ref.Repository) []oci.Credential
}

// Dependencies are the parts of the controller that a Member uses.
type Dependencies struct {
	Cache client.Reader
	// Live must read from the API server, and not from a cache.
	Live      client.WithWatch
	Settings  *settings.Store
	Mesh      Mesh
	Inventory *peers.LatestInventory
	Secrets   Secrets
	Events    events.EventRecorder
}

// Member is run by the leader only.
type Member struct {
	options Options
	deps    Dependencies
	copies  *copies.Reconciler
	// hub is nil until the hub's fingerprint is known. connectTried is closed after the first attempt to read it.
	hub          atomic.Pointer[link.Client]
	connectTried chan struct{}
	// orders is nil while the member is not known to be accepted.
	orders atomic.Pointer[link.Orders]
	// statuses is nil until the first pass over the copies.
	statuses   atomic.Pointer[[]v1alpha1.CopyStatus]
	reportSoon loop.Signal
	// transferSlot lets one image be transferred at a time, so that a layer that two images share is sent once.
	transferSlot chan struct{}
}

// New returns a Member that does nothing until it is run.
func New(options Options, deps Dependencies) *Member {
	return &Member{
		options: options, deps: deps, copies: copies.New(),
		connectTried: make(chan struct{}), reportSoon: loop.NewSignal(), transferSlot: make(chan struct{}, 1),
	}
}

func (m *Member) secret(suffix string) client.ObjectKey {
	return client.ObjectKey{Namespace: m.options.Release.Namespace, Name: m.options.Release.Name + "-fleet-" + suffix}
}

// Run works until ctx ends.
func (m *Member) Run(ctx context.Context) error {
	identity := bootstrap.AwaitIdentity(ctx, m.deps.Live, m.secret("member"), m.options.Name, m.options.Log)
	if identity == nil {
		return nil
	}
	m.options.Log.Info("this cluster is a member of a fleet", "name", m.options.Name, "key", identity.Fingerprint())
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { m.copies.Run(ctx, m) })
	running.Go(func() { m.sendReports(ctx) })
	s := &session{member: m, identity: identity, markConnectTried: sync.OnceFunc(func() { close(m.connectTried) })}
	for retries := 0; ctx.Err() == nil; retries++ {
		answered, err := s.run(ctx)
		if answered {
			retries = 0
		}
		if ctx.Err() == nil {
			s.warn(ctx, err)
		}
		// The jitter spreads out the members that reconnect after the hub restarts.
		loop.Sleep(ctx, wait.Jitter(backoff.Delay(retries)/2, 1))
	}
	if hub := m.hub.Load(); hub != nil {
		hub.Close()
	}
	return nil
}

// setOrders applies the hub's orders. nil means that the hub has refused this member.
func (m *Member) setOrders(orders *link.Orders) {
	m.orders.Store(orders)
	if m.pulls(orders) {
		m.copies.SetOrders(orders)
	} else {
		m.copies.SetOrders(nil)
		m.statuses.Store(nil)
	}
	m.reportSoon.Notify()
}

// pulls reports whether the member writes its own copies, which it does only if both sides are in pull mode.
func (m *Member) pulls(orders *link.Orders) bool {
	return orders != nil && orders.Mode == v1alpha1.ModePull && m.options.Mode == v1alpha1.ModePull
}

// event raises an Event about this cluster as a whole.
func (m *Member) event(ctx context.Context, severity, reason, message string) {
	// Kubernetes merges Events that differ only in their note, so the action has a hash of the note.
	action := fmt.Sprintf("Follow %.4x", sha256.Sum256([]byte(message)))
	m.deps.Events.Eventf(m.deps.Settings.ConfigMap(ctx), nil, severity, reason, action, "%s", message)
}
