package poll

import (
	"cmp"
	"context"
	"log/slog"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/controller/leave"
)

// DependentCounter reports, once rewriting is off, how many pods still need the mesh. An operator waits for 0 before uninstalling.
type DependentCounter struct {
	Cache    client.Reader
	Settings *settings.Store
	Events   events.EventRecorder
	Log      *slog.Logger

	// reported is the last count, or nil if there has been none since rewriting was turned off.
	reported *int
}

// report raises an Event if the count has changed.
func (c *DependentCounter) report(ctx context.Context) {
	policy := c.Settings.Get().Policy
	if policy.Enabled() {
		c.reported = nil
		return
	}
	var pods corev1.PodList
	var configMap corev1.ConfigMap
	if err := cmp.Or(c.Cache.List(ctx, &pods, client.UnsafeDisableDeepCopy), c.Cache.Get(ctx, c.Settings.Key, &configMap)); err != nil {
		return
	}
	count := 0
	for i := range pods.Items {
		if _, depends := leave.Describe(&pods.Items[i], policy.Endpoint()); depends {
			count++
		}
	}
	if c.reported == nil || count != *c.reported {
		c.reported = &count
		c.Log.Info("rewriting is off", "dependent_pods", count)
		// Kubernetes merges Events that differ only in their note, so the action has the count too.
		c.Events.Eventf(&configMap, nil, corev1.EventTypeNormal, "RewritingOff", "Count "+strconv.Itoa(count),
			"Pods that still depend on the mesh: %d. kuik-controller dependents lists them.", count)
	}
}
