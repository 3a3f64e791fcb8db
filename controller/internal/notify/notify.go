// Package notify sends every Event that the controller raises to an HTTP
// receiver too, as a signed CloudEvent.
//
// Raising an Event never waits for the receiver. Notifications wait in a bounded
// queue in memory, go out in order, and may arrive more than once.
package notify

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/tools/reference"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	queueLength = 1000
	// maxAge is how long after its Event a notification is dropped undelivered.
	maxAge = time.Hour
	// A warning that repeats within repeatInterval is sent once, much as Kubernetes merges repeated Events.
	repeatInterval = 10 * time.Minute
	// Failures to deliver raise an Event once they have lasted for warnAfter, and then once in every warnInterval.
	warnAfter    = 5 * time.Second
	warnInterval = 30 * time.Minute
)

var backoff = loop.Backoff{Initial: time.Second, Max: time.Minute}

// Config has the dependencies of a Notifier.
type Config struct {
	// Events gets every Event first.
	Events events.EventRecorder
	Scheme *runtime.Scheme
	// The settings and the Secret are read for each attempt, so that a correction applies to the notifications that are queued.
	Settings *settings.Store
	Secrets  client.Reader
	Log      *slog.Logger
}

// Notifier is an events.EventRecorder.
type Notifier struct {
	config Config
	// Outcomes counts notifications as delivered, retried or dropped.
	Outcomes *prometheus.CounterVec
	wake     loop.Signal
	// warnedAt belongs to the goroutine that delivers.
	warnedAt time.Time

	mu     sync.Mutex
	queue  []cloudEvent
	recent *simplelru.LRU[details, time.Time]
}

// cloudEvent is the JSON format of CloudEvents 1.0.
type cloudEvent struct {
	SpecVersion string    `json:"specversion"`
	ID          string    `json:"id"`
	Source      string    `json:"source"`
	Type        string    `json:"type"`
	Subject     string    `json:"subject,omitempty"`
	Time        time.Time `json:"time"`
	ContentType string    `json:"datacontenttype"`
	Data        details   `json:"data"`
}

type details struct {
	Severity  string `json:"severity"`
	Reason    string `json:"reason"`
	Message   string `json:"message"`
	Cure      string `json:"cure,omitempty"`
	Kind      string `json:"kind"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

// New returns a Notifier, which delivers nothing until it is Run.
func New(config Config) *Notifier {
	n := &Notifier{config: config, wake: loop.NewSignal(), Outcomes: prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "kuik_notifications_total", Help: "Notifications that were delivered, retried or dropped.",
	}, []string{"outcome"})}
	n.recent, _ = simplelru.NewLRU[details, time.Time](queueLength, nil) // the size is positive
	return n
}

// Eventf implements events.EventRecorder.
func (n *Notifier) Eventf(regarding, related runtime.Object, severity, reason, action, note string, args ...any) {
	n.config.Events.Eventf(regarding, related, severity, reason, action, note, args...)
	current := n.config.Settings.Get()
	if current == nil || current.Notifications.SecretName == "" || current.Notifications.WarningsOnly && severity != corev1.EventTypeWarning {
		return
	}
	about, err := reference.GetReference(n.config.Scheme, regarding)
	if err != nil {
		n.config.Log.Error("an Event is about an object of unknown kind", "reason", reason, "error", err)
		return
	}
	subject := about.Kind + "/" + about.Name
	if about.Namespace != "" && about.Kind != "Namespace" {
		subject = about.Kind + "/" + about.Namespace + "/" + about.Name
	}
	n.enqueue(cloudEvent{
		SpecVersion: "1.0", ID: rand.Text(), Source: current.Notifications.Source, Type: "io.kuik-mesh." + reason, Subject: subject,
		Time: time.Now().UTC(), ContentType: "application/json",
		Data: details{
			Severity: severity, Reason: reason, Message: fmt.Sprintf(note, args...), Cure: api.Code(reason).Kind().Cure,
			Kind: about.Kind, Namespace: about.Namespace, Name: about.Name,
		},
	})
}

func (n *Notifier) enqueue(event cloudEvent) {
	n.mu.Lock()
	defer n.mu.Unlock()
	// Normal Events are sent even if they repeat, because a receiver may be waiting for a set to become ready again.
	if event.Data.Severity == corev1.EventTypeWarning {
		if last, seen := n.recent.Get(event.Data); seen && time.Since(last) < repeatInterval {
			return
		}
		n.recent.Add(event.Data, time.Now())
	} else {
		n.forgetWarnings(event.Data)
	}
	n.queue = append(n.queue, event)
	if len(n.queue) > queueLength {
		// Drop the oldest Normal Event, or the oldest warning if there is none.
		drop := max(slices.IndexFunc(n.queue, func(e cloudEvent) bool { return e.Data.Severity != corev1.EventTypeWarning }), 0)
		n.queue = slices.Delete(n.queue, drop, drop+1)
		n.Outcomes.WithLabelValues("dropped").Inc()
	}
	n.wake.Notify()
}

// forgetWarnings is called when an object has recovered, so that the same warning about it is sent again if it comes back.
func (n *Notifier) forgetWarnings(about details) {
	for _, warning := range n.recent.Keys() {
		if warning.Name == about.Name && warning.Namespace == about.Namespace && warning.Kind == about.Kind {
			n.recent.Remove(warning)
		}
	}
}

func (n *Notifier) dequeue() (cloudEvent, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.queue) == 0 {
		return cloudEvent{}, false
	}
	event := n.queue[0]
	n.queue = n.queue[1:]
	return event, true
}

// Run delivers until ctx ends.
func (n *Notifier) Run(ctx context.Context) error {
	sender := &sender{secrets: n.config.Secrets, namespace: n.config.Settings.Key.Namespace}
	defer sender.close()
	n.run(ctx, sender.send)
	return nil
}

type sendFunc func(context.Context, settings.Notifications, cloudEvent) error

func (n *Notifier) run(ctx context.Context, send sendFunc) {
	for ctx.Err() == nil {
		event, found := n.dequeue()
		if !found {
			n.wake.Wait(ctx, time.Hour)
			continue
		}
		outcome := n.deliver(ctx, event, send)
		n.Outcomes.WithLabelValues(outcome).Inc()
	}
}

// deliver sends one notification, and retries until it is accepted, permanently rejected or too old.
func (n *Notifier) deliver(ctx context.Context, event cloudEvent, send sendFunc) (outcome string) {
	began := time.Now()
	for retries := 0; time.Since(event.Time) < maxAge && ctx.Err() == nil; retries++ {
		target := n.config.Settings.Get().Notifications
		if target.SecretName == "" {
			break
		}
		err := send(ctx, target, event)
		if err == nil {
			return "delivered"
		}
		response, _ := errors.AsType[statusError](err)
		if response.permanent() {
			n.warn(ctx, err)
			break
		}
		if time.Since(began) >= warnAfter && ctx.Err() == nil {
			n.warn(ctx, err)
		}
		n.Outcomes.WithLabelValues("retried").Inc()
		loop.Sleep(ctx, max(backoff.Delay(retries), response.retryAfter))
	}
	return "dropped"
}

// warn reports a failure to deliver. The Event goes to the API server only, since the receiver is what fails.
func (n *Notifier) warn(ctx context.Context, problem error) {
	n.config.Log.Warn("cannot deliver a notification", "error", problem)
	if time.Since(n.warnedAt) > warnInterval {
		n.warnedAt = time.Now()
		n.config.Events.Eventf(n.config.Settings.ConfigMap(ctx), nil, corev1.EventTypeWarning,
			string(api.CodeNotificationsFailing), "Notify", "%.900s", problem.Error())
	}
}
