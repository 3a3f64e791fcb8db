package imageset

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// condition is a metav1.Condition without its type and times.
type condition struct {
	isTrue          bool
	reason, message string
}

// isProblem reports whether the reason is a problem's code, and not just work in progress.
func (c condition) isProblem() bool { return api.Code(c.reason).Kind().Cure != "" }

func failure(code api.Code, message string) condition {
	if !strings.HasSuffix(message, ".") {
		message += "."
	}
	return condition{reason: string(code), message: message + " " + code.Kind().Cure}
}

// summaryOf returns a message that applies to count images, and names the first of them.
func summaryOf(first, message string, count int) string {
	if count > 1 {
		return fmt.Sprintf("%.300s and %d more: %s", first, count-1, message)
	}
	return fmt.Sprintf("%.300s: %s", first, message)
}

// nextStatus returns a set's status in this cluster. It leaves the fields about its placement as they are.
func nextStatus(set *v1alpha1.ImageSet, entries []entry, prePull *prePullStatus, stale bool, now time.Time) v1alpha1.ImageSetStatus {
	status := v1alpha1.ImageSetStatus{
		ObservedGeneration: set.Generation, Conditions: slices.Clone(set.Status.Conditions),
		Clusters: set.Status.Clusters, ReadyClusters: set.Status.ReadyClusters,
	}
	var bytes int64
	done := 0
	for _, e := range entries {
		status.Images = append(status.Images, e.ImageStatus)
		bytes += e.SizeBytes
		if e.State == v1alpha1.StateReplicated {
			done++
		}
	}
	status.Replicated = fmt.Sprintf("%d/%d", done, len(entries))
	status.Size = humanize.IBytes(uint64(max(bytes, 0)))
	record := func(kind string, c condition) {
		next := metav1.Condition{
			Type: kind, Status: metav1.ConditionFalse, Reason: c.reason, Message: c.message,
			ObservedGeneration: set.Generation, LastTransitionTime: metav1.NewTime(now.Truncate(time.Second)),
		}
		if c.isTrue {
			next.Status = metav1.ConditionTrue
		}
		if stale && (kind == v1alpha1.ConditionReady || kind == v1alpha1.ConditionReplicated) {
			next.Status = metav1.ConditionUnknown
			next.Reason = "MeshUnreachable"
			next.Message = "No peer answers the controller. Check the peers' pods, and that their status port is open to it."
		}
		meta.SetStatusCondition(&status.Conditions, next)
	}
	ready := replication(status.Images, done)
	record(v1alpha1.ConditionReplicated, ready)
	if prePull == nil {
		meta.RemoveStatusCondition(&status.Conditions, v1alpha1.ConditionPrePulled)
	} else {
		status.Nodes = fmt.Sprintf("%d/%d", prePull.complete, prePull.selected)
		pulled := prePull.condition(status.Images)
		record(v1alpha1.ConditionPrePulled, pulled)
		if ready.isTrue && pulled.isTrue {
			ready.message += " " + pulled.message
		} else if ready.isTrue || pulled.isProblem() && !ready.isProblem() {
			ready = pulled
		}
	}
	if refreshOf(set) == 0 {
		meta.RemoveStatusCondition(&status.Conditions, v1alpha1.ConditionRefreshed)
	} else {
		record(v1alpha1.ConditionRefreshed, freshness(status.Images))
	}
	if ready.isTrue {
		ready.reason = v1alpha1.ConditionReady
	}
	record(v1alpha1.ConditionReady, ready)
	return status
}

func filter(images []v1alpha1.ImageStatus, wanted func(*v1alpha1.ImageStatus) bool) []v1alpha1.ImageStatus {
	return slices.DeleteFunc(slices.Clone(images), func(image v1alpha1.ImageStatus) bool { return !wanted(&image) })
}

func replication(images []v1alpha1.ImageStatus, done int) condition {
	if bad := filter(images, func(i *v1alpha1.ImageStatus) bool { return i.Message != "" }); len(bad) > 0 {
		alike := filter(bad, func(i *v1alpha1.ImageStatus) bool { return i.State == bad[0].State })
		return failure(api.Code(bad[0].State), summaryOf(bad[0].Image, bad[0].Message, len(alike)))
	}
	if done == len(images) {
		return condition{true, v1alpha1.StateReplicated, "Every image is pinned and has its replicas."}
	}
	waiting := condition{reason: v1alpha1.StateReplicating, message: fmt.Sprintf("%d of %d images have their replicas.", done, len(images))}
	if slices.ContainsFunc(images, func(i v1alpha1.ImageStatus) bool { return i.State == v1alpha1.StateFetching }) {
		waiting.reason = v1alpha1.StateFetching
	}
	return waiting
}

func freshness(images []v1alpha1.ImageStatus) condition {
	if stale := filter(images, func(i *v1alpha1.ImageStatus) bool { return i.RefreshError != "" }); len(stale) > 0 {
		return failure(api.CodeRefreshFailed, summaryOf(stale[0].Image, stale[0].RefreshError, len(stale)))
	}
	return condition{true, v1alpha1.ConditionRefreshed, "No check of a tag has failed."}
}

type event struct{ kind, reason, message string }

// eventsFor returns the Events for a change of status: one for each reason, however many images share it.
func eventsFor(before, after *v1alpha1.ImageSetStatus) []event {
	earlier := usage.StatusByImage(before)
	var events []event
	var images []string
	counts := map[string]int{}
	add := func(image, kind, reason, message string) {
		counts[reason]++
		if counts[reason] == 1 {
			events = append(events, event{kind, reason, message})
			images = append(images, image)
		}
	}
	for _, image := range after.Images {
		was := earlier[image.Image]
		if image.Message != "" && image.State != was.State {
			add(image.Image, corev1.EventTypeWarning, image.State, image.Message)
		}
		if image.RefreshError != "" && was.RefreshError == "" {
			add(image.Image, corev1.EventTypeWarning, string(api.CodeRefreshFailed), image.RefreshError)
		}
		if image.Digest != was.Digest && image.Digest != "" && was.Digest != "" {
			add(image.Image, corev1.EventTypeNormal, "TagMoved", "Now keeping "+image.Digest+" in place of "+was.Digest+".")
		}
	}
	states := map[string]string{}
	for _, cluster := range before.Clusters {
		states[cluster.Name] = cluster.State
	}
	for _, cluster := range after.Clusters {
		if cluster.State != states[cluster.Name] && (condition{reason: cluster.State}).isProblem() {
			add("Cluster "+cluster.Name, corev1.EventTypeWarning, cluster.State, cluster.Message)
		}
	}
	for i := range events {
		events[i].message = summaryOf(images[i], events[i].message, counts[events[i].reason])
	}
	became := func(conditionType, kind, reason string) {
		was, is := meta.FindStatusCondition(before.Conditions, conditionType), meta.FindStatusCondition(after.Conditions, conditionType)
		if is != nil && is.Reason == reason && (was == nil || was.Reason != reason) {
			events = append(events, event{kind, reason, is.Message})
		}
	}
	became(v1alpha1.ConditionPrePulled, corev1.EventTypeWarning, string(api.CodePrePullFailed))
	became(v1alpha1.ConditionPlaced, corev1.EventTypeWarning, string(api.CodeNoMatchingClusters))
	became(v1alpha1.ConditionPlaced, corev1.EventTypeWarning, string(api.CodePlacementRefused))
	became(v1alpha1.ConditionReady, corev1.EventTypeNormal, v1alpha1.ConditionReady)
	return events
}
