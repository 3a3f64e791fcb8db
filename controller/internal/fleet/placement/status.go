package placement

import (
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// maxDigests, over all of a set's clusters, keeps its status well within what the API server stores.
const maxDigests = 5000

// Clear removes the fields of a former placement from a set's status.
func Clear(set *v1alpha1.ImageSet) {
	set.Status.Clusters = nil
	set.Status.ReadyClusters = ""
	meta.RemoveStatusCondition(&set.Status.Conditions, v1alpha1.ConditionPlaced)
}

// Refuse says in a set's status why it is not placed. The clusters in keep stay listed, so that they keep their copies.
func Refuse(set *v1alpha1.ImageSet, before *v1alpha1.ImageSetStatus, why string, keep []v1alpha1.ClusterStatus, now time.Time) {
	set.Status.Clusters = nil
	set.Status.ReadyClusters = fmt.Sprintf("0/%d", len(keep))
	for _, cluster := range keep {
		set.Status.Clusters = append(set.Status.Clusters, v1alpha1.ClusterStatus{
			Name: cluster.Name, State: v1alpha1.StatePending, Message: "It keeps its copy until the placement is corrected.",
		})
	}
	refused := failure(api.CodePlacementRefused, fmt.Sprintf("%.600s.", why))
	setConditions(set, before, refused, refused, now)
}

// Apply chooses the clusters and adds their reports to the set's status, which until then describes only the hub's own mesh.
func (r *Rule) Apply(clusters []*Cluster, before *v1alpha1.ImageSetStatus, now time.Time) {
	earlier := map[string]v1alpha1.ClusterStatus{}
	for _, cluster := range before.Clusters {
		earlier[cluster.Name] = cluster
	}
	chosen, matching := r.choose(clusters, earlier)
	var all, waiting []v1alpha1.ClusterStatus
	for _, cluster := range chosen {
		status := r.clusterStatus(cluster, earlier[cluster.Name])
		status.Digests = status.Digests[:min(len(status.Digests), maxDigests/len(chosen))]
		all = append(all, status)
		if !status.Ready {
			waiting = append(waiting, status)
		}
	}
	r.set.Status.Clusters = all
	r.set.Status.ReadyClusters = fmt.Sprintf("%d/%d", len(all)-len(waiting), len(all))

	placed := success(v1alpha1.ConditionPlaced, fmt.Sprintf("Clusters chosen: %d.", len(all)))
	if wanted := r.set.Spec.Placement.NumberOfClusters; len(clusters) == 0 {
		placed = failure(api.CodeNoMatchingClusters, "The hub has no accepted member.")
	} else if matching == 0 {
		placed = failure(api.CodeNoMatchingClusters, fmt.Sprintf("No accepted member matches %.300q.", r.selector))
	} else if len(all) < wanted {
		placed = failure(api.CodeNoMatchingClusters,
			fmt.Sprintf("The set asks for %d clusters and has %d; %d match, and a silent one is not chosen.", wanted, len(all), matching))
	}
	ready := placed
	if placed.Status == metav1.ConditionTrue {
		ready = readiness(waiting, len(all))
	}
	setConditions(r.set, before, placed, ready, now)
}

func (r *Rule) clusterStatus(cluster *Cluster, before v1alpha1.ClusterStatus) v1alpha1.ClusterStatus {
	if cluster.Unavailable != "" {
		return v1alpha1.ClusterStatus{Name: cluster.Name, State: v1alpha1.StateUnknown, Message: cluster.Unavailable}
	}
	status := v1alpha1.ClusterStatus{Name: cluster.Name, State: v1alpha1.StatePending}
	variant := r.For(cluster)
	report := cluster.Copies[variant.Key()]
	current := variant.Spec != nil && report.Revision == variant.Revision
	// Until the member reports on the current revision, it is known to have only the digests that it had before.
	for i, image := range variant.Images {
		d := image.OnHub.Digest.String()
		if current && !slices.Contains(report.Lacks, i) || !current && slices.Contains(before.Digests, d) {
			status.Digests = append(status.Digests, d)
		}
	}
	switch {
	case current && report.State != v1alpha1.ConditionReady:
		status.State, status.Message = report.State, report.Message
	case !r.complete:
		status.Message = "The hub does not have every image yet."
	case current:
		status.Ready = true
		status.State = v1alpha1.ConditionReady
	}
	return status
}

// readiness returns the Ready condition. Its message names a cluster that has a problem, else a silent one, else the first
// that is not ready.
func readiness(waiting []v1alpha1.ClusterStatus, all int) metav1.Condition {
	if len(waiting) == 0 {
		return success(v1alpha1.ConditionReady, fmt.Sprintf("Every image is ready in every chosen cluster (%d).", all))
	}
	silent := func(c v1alpha1.ClusterStatus) bool { return c.State == v1alpha1.StateUnknown }
	failed := func(c v1alpha1.ClusterStatus) bool { return api.Code(c.State).Kind().Cure != "" }
	ready := metav1.Condition{Status: metav1.ConditionFalse, Reason: "Distributing"}
	first := waiting[0]
	if at := slices.IndexFunc(waiting, failed); at >= 0 {
		first = waiting[at]
		ready.Reason = first.State
	} else if at := slices.IndexFunc(waiting, silent); at >= 0 {
		first = waiting[at]
		ready = metav1.Condition{Status: metav1.ConditionUnknown, Reason: "ClusterUnknown"}
	}
	ready.Message = fmt.Sprintf("%d of %d clusters are ready. %s: %s.", all-len(waiting), all, first.Name, first.State)
	if first.Message != "" {
		ready.Message += " " + first.Message
	}
	return ready
}

func success(reason, message string) metav1.Condition {
	return metav1.Condition{Status: metav1.ConditionTrue, Reason: reason, Message: message}
}

func failure(code api.Code, message string) metav1.Condition {
	return metav1.Condition{Status: metav1.ConditionFalse, Reason: string(code), Message: message + " " + code.Kind().Cure}
}

// setConditions sets Placed and Ready. If the set is placed but is not ready in the hub's own mesh, Ready keeps saying that.
func setConditions(set *v1alpha1.ImageSet, before *v1alpha1.ImageSetStatus, placed, ready metav1.Condition, now time.Time) {
	own := meta.FindStatusCondition(set.Status.Conditions, v1alpha1.ConditionReady)
	if own != nil && own.Status != metav1.ConditionTrue && placed.Status == metav1.ConditionTrue {
		ready = *own
	}
	placed.Type, ready.Type = v1alpha1.ConditionPlaced, v1alpha1.ConditionReady
	for _, condition := range []metav1.Condition{placed, ready} {
		condition.ObservedGeneration = set.Generation
		// The transition time is compared with the stored status. Ready may have had another value in between, within this pass.
		condition.LastTransitionTime = metav1.NewTime(now.Truncate(time.Second))
		if was := meta.FindStatusCondition(before.Conditions, condition.Type); was != nil && was.Status == condition.Status {
			condition.LastTransitionTime = was.LastTransitionTime
		}
		if is := meta.FindStatusCondition(set.Status.Conditions, condition.Type); is != nil {
			*is = condition
		} else {
			set.Status.Conditions = append(set.Status.Conditions, condition)
		}
	}
}
