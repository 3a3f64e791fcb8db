// Package startup removes the start-up taint from a new node once its peer is ready.
// It also removes it after a timeout, so that no node stays unschedulable because of the mesh.
package startup

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/events"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

const (
	// podGrace is ample for the DaemonSet to create a node's peer pod. A node that has none by then is assumed never to get one.
	podGrace        = 30 * time.Second
	recheckInterval = 500 * time.Millisecond
)

// Tainted reports whether a node has the start-up taint.
func Tainted(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, webhook.IsStartupTaint)
}

// Reconciler removes the taint, whether the webhook or the node's own configuration added it.
type Reconciler struct {
	Cache    client.Reader
	Live     client.Client
	Peers    *peers.Tracker
	Settings *settings.Store
	Events   events.EventRecorder
}

// Reconcile removes the taint from one node, or checks again shortly.
func (r *Reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	var node corev1.Node
	if err := r.Cache.Get(ctx, request.NamespacedName, &node); err != nil || !Tainted(&node) {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	peer := r.Peers.On(node.Name)
	age := time.Since(node.CreationTimestamp.Time)
	timeout := time.Duration(r.Settings.Get().StartupTimeoutSeconds) * time.Second
	// A pod that was ready before the node was created may be left over from an earlier node of the same name.
	ready := peer.State == peers.Ready && !peer.Since.Before(node.CreationTimestamp.Time)
	if !ready && age < timeout && (peer.State == peers.Starting || age < podGrace) {
		return reconcile.Result{RequeueAfter: recheckInterval}, nil
	}
	removed, err := Untaint(ctx, r.Live, node.Name)
	if removed && peer.State == peers.Starting {
		const code = api.CodeStartupTimedOut
		r.Events.Eventf(&node, nil, corev1.EventTypeWarning, string(code), "Untaint",
			"The node now takes pods, although its peer is not ready after %s. %s", age.Round(time.Second), code.Kind().Cure)
	}
	return reconcile.Result{}, err
}

// Untaint removes the start-up taint and no other. It reports whether there was one.
func Untaint(ctx context.Context, cluster client.Client, name string) (removed bool, _ error) {
	err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		var node corev1.Node
		if err := cluster.Get(ctx, client.ObjectKey{Name: name}, &node); err != nil || !Tainted(&node) {
			return err
		}
		patch := fmt.Appendf(nil, `[{"op": "replace", "path": "/metadata/resourceVersion", "value": %q}`, node.ResourceVersion)
		for i, taint := range slices.Backward(node.Spec.Taints) {
			if webhook.IsStartupTaint(taint) {
				patch = fmt.Appendf(patch, `, {"op": "remove", "path": "/spec/taints/%d"}`, i)
			}
		}
		err := cluster.Patch(ctx, &node, client.RawPatch(types.JSONPatchType, append(patch, ']')))
		removed = err == nil
		return err
	})
	return removed, client.IgnoreNotFound(err)
}
