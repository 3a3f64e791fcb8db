// Package copies reconciles a member's copies of the ImageSets that its hub has placed on it, and reports their state.
// The member runs it in pull mode, and the hub in push mode.
package copies

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

const (
	// debounce lets a burst of changes cost one pass.
	debounce    = 250 * time.Millisecond
	callTimeout = 15 * time.Second
)

// Target is the member cluster that the copies are written to.
type Target interface {
	// Connect returns a client that reads from the member's API server, and not from a cache.
	Connect(context.Context) (client.WithWatch, error)
	// Allow returns why the member does not accept a set, or nil if it does.
	Allow(link.Assignment) error
	// Report receives the outcome of each pass. With an error there are no statuses.
	Report(context.Context, []v1alpha1.CopyStatus, error)
}

// Reconciler makes a pass whenever the orders or the member's sets change, and once in each heartbeat.
type Reconciler struct {
	orders atomic.Pointer[link.Orders]
	wake   loop.Signal
}

// New returns a Reconciler that has no orders.
func New() *Reconciler { return &Reconciler{wake: loop.NewSignal()} }

// SetOrders sets the desired state. With nil, the Reconciler leaves the copies as they are.
func (r *Reconciler) SetOrders(orders *link.Orders) {
	old := r.orders.Swap(orders)
	if orders != nil && (old == nil || old.Revision != orders.Revision) {
		r.wake.Notify()
	}
}

// Run works until ctx ends.
func (r *Reconciler) Run(ctx context.Context, target Target) {
	for ctx.Err() == nil {
		orders := r.orders.Load()
		if orders == nil {
			r.wake.Wait(ctx, time.Hour)
			continue
		}
		var statuses []v1alpha1.CopyStatus
		var version string
		cluster, err := target.Connect(ctx)
		if err == nil {
			statuses, version, err = reconcileAll(ctx, cluster, target, orders.Sets)
		}
		if ctx.Err() != nil {
			return
		}
		target.Report(ctx, statuses, err)
		if loop.Sleep(ctx, debounce) {
			r.awaitChange(ctx, orders.Heartbeat, cluster, version)
		}
	}
}

// awaitChange returns on new orders, on the first change to a set after the given resource version, or after limit.
// With an empty version it watches no sets.
func (r *Reconciler) awaitChange(ctx context.Context, limit time.Duration, cluster client.WithWatch, version string) {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, done := context.WithCancel(ctx)
	defer done()
	if version != "" {
		watching.Go(func() {
			since := &client.ListOptions{Raw: &metav1.ListOptions{ResourceVersion: version}}
			changes, err := cluster.Watch(ctx, &v1alpha1.ImageSetList{}, since)
			if err != nil {
				return // the next pass will meet the same fault, and report it
			}
			defer changes.Stop()
			select {
			case _, changed := <-changes.ResultChan():
				if changed {
					done()
				}
			case <-ctx.Done():
			}
		})
	}
	r.wake.Wait(ctx, limit)
}

// isCopy accepts either the label or the annotation, so that if somebody removes one, it is put back like any other change.
func isCopy(set *v1alpha1.ImageSet) bool {
	return set.Labels[v1alpha1.PlacedLabel] != "" || set.Annotations[v1alpha1.RevisionAnnotation] != ""
}

func withTimeout(ctx context.Context, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return call(ctx)
}

// unreachable reports whether err means that the API server did not answer, as opposed to refusing the request.
func unreachable(err error) bool {
	var refusal apierrors.APIStatus
	return err != nil && !errors.As(err, &refusal)
}

// reconcileAll writes the wanted copies and deletes the others. It returns their statuses, and the resource version that it read.
func reconcileAll(
	ctx context.Context, cluster client.Client, target Target, wanted []link.Assignment,
) ([]v1alpha1.CopyStatus, string, error) {
	var statuses []v1alpha1.CopyStatus
	var list v1alpha1.ImageSetList
	if err := withTimeout(ctx, func(ctx context.Context) error { return cluster.List(ctx, &list) }); err != nil {
		return nil, "", err
	}
	existing := map[string]*v1alpha1.ImageSet{}
	for i := range list.Items {
		existing[client.ObjectKeyFromObject(&list.Items[i]).String()] = &list.Items[i]
	}
	for _, assignment := range wanted {
		set := existing[assignment.Key()]
		delete(existing, assignment.Key())
		if assignment.Spec == nil {
			continue
		}
		status, err := reconcileCopy(ctx, cluster, target, assignment, set)
		if err != nil {
			return nil, "", err
		}
		statuses = append(statuses, status)
	}
	for key, set := range existing {
		if !isCopy(set) || set.DeletionTimestamp != nil {
			continue
		}
		err := withTimeout(ctx, func(ctx context.Context) error { return cluster.Delete(ctx, set, client.Preconditions{UID: &set.UID}) })
		if unreachable(err) {
			return nil, "", err
		} else if client.IgnoreNotFound(err) != nil && !apierrors.IsConflict(err) {
			message := "It cannot be deleted: " + err.Error()
			statuses = append(statuses, v1alpha1.CopyStatus{Set: key, State: string(api.CodeCopyRefused), Message: message})
		}
	}
	return statuses, list.ResourceVersion, nil
}

// reconcileCopy writes one copy if it differs from its assignment. set is nil if there is no copy yet.
// It returns an error only if the API server is unreachable. A refusal goes into the status.
func reconcileCopy(
	ctx context.Context, cluster client.Client, target Target, assignment link.Assignment, set *v1alpha1.ImageSet,
) (v1alpha1.CopyStatus, error) {
	refused := func(format string, args ...any) (v1alpha1.CopyStatus, error) {
		status := statusOf(assignment, &v1alpha1.ImageSet{})
		status.State = string(api.CodeCopyRefused)
		status.Message = fmt.Sprintf(format, args...)
		return status, nil
	}
	if err := target.Allow(assignment); err != nil {
		return refused("%v.", err)
	}
	switch {
	case set == nil:
		set = &v1alpha1.ImageSet{ObjectMeta: metav1.ObjectMeta{Namespace: assignment.Namespace, Name: assignment.Name}}
	case !isCopy(set):
		return refused("The member has an ImageSet %s of its own. Rename one of the two.", assignment.Key())
	case set.DeletionTimestamp != nil:
		return refused("The copy is being deleted, and a finalizer holds it.")
	case matches(set, assignment):
		return statusOf(assignment, set), nil
	}
	set.Spec = *assignment.Spec.DeepCopy()
	set.Spec.Placement = nil // if the member is a hub too, its own hub must not be able to place sets on its members
	metav1.SetMetaDataLabel(&set.ObjectMeta, v1alpha1.PlacedLabel, "true")
	metav1.SetMetaDataAnnotation(&set.ObjectMeta, v1alpha1.RevisionAnnotation, assignment.Revision)
	err := withTimeout(ctx, func(ctx context.Context) error {
		if set.ResourceVersion == "" {
			return cluster.Create(ctx, set)
		}
		return cluster.Update(ctx, set)
	})
	switch {
	case unreachable(err):
		return v1alpha1.CopyStatus{}, err
	case err == nil:
		return statusOf(assignment, set), nil
	case apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) && set.ResourceVersion != "":
		// The set has changed since it was listed, and that change starts the next pass.
		return statusOf(assignment, &v1alpha1.ImageSet{}), nil
	case apierrors.IsNotFound(err):
		return refused("The member has no namespace %s. Create it there.", assignment.Namespace)
	}
	return refused("%v", err)
}

// matches compares the specs as JSON. A semantic comparison would equate absent tolerations, which tolerate every taint,
// with an empty list.
func matches(set *v1alpha1.ImageSet, assignment link.Assignment) bool {
	is, _ := json.Marshal(set.Spec) // both came from JSON
	should, _ := json.Marshal(assignment.Spec)
	marked := set.Labels[v1alpha1.PlacedLabel] == "true" && set.Annotations[v1alpha1.RevisionAnnotation] == assignment.Revision
	return marked && bytes.Equal(is, should)
}

func statusOf(assignment link.Assignment, set *v1alpha1.ImageSet) v1alpha1.CopyStatus {
	status := v1alpha1.CopyStatus{Set: assignment.Key(), Revision: assignment.Revision, State: v1alpha1.StatePending}
	for i, name := range assignment.Spec.Images {
		held := func(image v1alpha1.ImageStatus) bool { return image.Image == name && image.Copies > 0 }
		if !slices.ContainsFunc(set.Status.Images, held) {
			status.Lacks = append(status.Lacks, i)
		}
	}
	switch ready := meta.FindStatusCondition(set.Status.Conditions, v1alpha1.ConditionReady); {
	case ready == nil || ready.ObservedGeneration != set.Generation:
	case !matches(set, assignment):
		status.State = string(api.CodeCopyRefused)
		status.Message = "Something on the member changes the copy as it is written, such as an admission policy."
	case ready.Status == metav1.ConditionTrue:
		status.State = v1alpha1.ConditionReady
	case ready.Status == metav1.ConditionUnknown:
		status.State, status.Message = v1alpha1.StateUnknown, ready.Message
	default:
		status.State, status.Message = ready.Reason, ready.Message
	}
	return status
}
