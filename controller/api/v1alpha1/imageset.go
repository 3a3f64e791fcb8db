package v1alpha1

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// The conditions of an ImageSet, besides ConditionReplicated.
const (
	// ConditionReady is true when Replicated is true, and so is PrePulled if the set pre-pulls.
	ConditionReady = "Ready"
	// ConditionPrePulled is true when every chosen node's runtime has every image.
	ConditionPrePulled = "PrePulled"
	// ConditionRefreshed is true when the registry answered the last lookup of each tag.
	ConditionRefreshed = "Refreshed"
)

// The states of an image that are not problems. Any other state is a problem's code.
const (
	StateFetching    = "Fetching"
	StateReplicating = "Replicating"
	StateReplicated  = "Replicated"
)

// PrePullLabel marks the DaemonSet and the pods that pre-pull a set. Its value is the set's UID.
const PrePullLabel = "kuik-mesh.io/pre-pull"

// ImageSet keeps images in the mesh, and optionally in nodes' runtimes, whether or not a workload uses them.
//
// +kubebuilder:object:generate=false
// +kubebuilder:resource:shortName=iset
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Ready,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].status`
// +kubebuilder:printcolumn:name=Reason,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].reason`
// +kubebuilder:printcolumn:name=Images,type=string,JSONPath=`.status.replicated`
// +kubebuilder:printcolumn:name=Nodes,type=string,JSONPath=`.status.nodes`
// +kubebuilder:printcolumn:name=Clusters,type=string,JSONPath=`.status.readyClusters`
// +kubebuilder:printcolumn:name=Size,type=string,JSONPath=`.status.size`
// +kubebuilder:printcolumn:name=Refresh,type=string,JSONPath=`.spec.refresh`
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=`.metadata.creationTimestamp`
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].message`,priority=1
type ImageSet struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	// +required
	Spec   ImageSetSpec   `json:"spec"`
	Status ImageSetStatus `json:"status,omitzero"`
}

// ImageSetSpec is what a user asks for.
//
// +kubebuilder:validation:XValidation:rule="size(self.images) <= 100 || !has(self.prePull) && !(has(self.placement) && has(self.placement.overrides) && self.placement.overrides.exists(o, has(o.prePull)))",message="a set that pre-pulls runs a container for each image, and may have 100; split it"
type ImageSetSpec struct {
	// Images are names as in a pod, by tag or digest. An invalid name does not hold up the others.
	// +required
	// +kubebuilder:validation:MinItems=1
	// +kubebuilder:validation:MaxItems=500
	// +kubebuilder:validation:items:MinLength=1
	// +kubebuilder:validation:items:MaxLength=512
	Images []string `json:"images"`
	// Replicas is how many peers keep each image: a number, or "all". The default is the namespace's replication factor.
	// +kubebuilder:validation:Schemaless
	// +kubebuilder:validation:XIntOrString
	// +kubebuilder:validation:XValidation:rule="type(self) == string ? self == 'all' : self >= 1 && self <= 100000",message="give a whole number from 1, or all"
	Replicas *intstr.IntOrString `json:"replicas,omitempty"`
	// ImagePullSecrets are as in a pod. The default is those of the service account named default.
	// +kubebuilder:validation:MaxItems=32
	ImagePullSecrets []corev1.LocalObjectReference `json:"imagePullSecrets,omitempty"`
	// Refresh is how often to check whether the tags have moved, such as 1h. Without it the set keeps its first digests.
	// ---
	// It is a string and not a metav1.Duration, so that one invalid set cannot make a whole list fail to decode.
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:XValidation:rule="self.matches('^([0-9]{1,5}([.][0-9]+)?(s|m|h))+$') && duration(self) >= duration('10s')",message="give 10s or more, in s, m or h, such as 30m or 24h"
	Refresh string `json:"refresh,omitempty"`
	// PrePull also pulls the images into the runtimes of these nodes, and keeps them there. {} selects every Linux node.
	PrePull *PrePull `json:"prePull,omitempty"`
	// Placement, on a hub, assigns the set to member clusters. PrePull then applies to them, and not to the hub.
	Placement *Placement `json:"placement,omitempty"`
}

// PrePull selects the nodes whose runtimes get the images.
type PrePull struct {
	// NodeSelector is as in a pod.
	// +kubebuilder:validation:MaxProperties=64
	NodeSelector map[string]string `json:"nodeSelector,omitempty"`
	// Tolerations are as in a pod. The default tolerates every taint, and an empty list none.
	// +kubebuilder:validation:MaxItems=64
	Tolerations []corev1.Toleration `json:"tolerations,omitzero"`
}

// ImageSetStatus reports on the set. It is also where the controller stores which digests the set keeps.
type ImageSetStatus struct {
	// ObservedGeneration is the generation that this status describes.
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`
	// Images has the state of each image of the set.
	Images []ImageStatus `json:"images,omitempty"`
	// Replicated counts the images that have their replicas, out of all.
	Replicated string `json:"replicated,omitempty"`
	// Nodes counts the nodes that have pulled the images, out of those selected.
	Nodes string `json:"nodes,omitempty"`
	// Size is that of one replica of every image.
	Size string `json:"size,omitempty"`
	// Conditions are Ready and Replicated, and also PrePulled, Refreshed and Placed if the spec asks for those.
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	// Clusters are the members that the placement has chosen.
	Clusters []ClusterStatus `json:"clusters,omitempty"`
	// ReadyClusters counts the clusters that are ready, out of those chosen.
	ReadyClusters string `json:"readyClusters,omitempty"`
}

// ImageStatus is the state of one image of a set.
type ImageStatus struct {
	// Image is the name as in the spec.
	// +required
	Image string `json:"image"`
	// State is Fetching, Replicating, Replicated, or the code of a problem.
	// +required
	State string `json:"state"`
	// Message describes the problem, if there is one.
	Message string `json:"message,omitempty"`
	// Digest is what the set keeps. It is filled in once the set's own credentials have been able to read the image.
	Digest string `json:"digest,omitempty"`
	// SizeBytes is the size of one replica.
	SizeBytes int64 `json:"sizeBytes,omitempty"`
	// Copies counts the live peers that have a complete replica.
	Copies int `json:"copies"`
	// Wanted is the number of replicas that the image needs.
	Wanted int `json:"wanted"`
	// Nodes counts the selected nodes whose runtime has the image.
	Nodes int `json:"nodes,omitempty"`
	// CheckedAt is when the registry last confirmed the digest.
	CheckedAt *metav1.Time `json:"checkedAt,omitempty"`
	// RefreshError is why the registry has not confirmed it since.
	RefreshError string `json:"refreshError,omitempty"`
	// PrePullError is why some node does not have the image.
	PrePullError string `json:"prePullError,omitempty"`
}

// ImageSetList is a list of ImageSet.
//
// +kubebuilder:object:generate=false
type ImageSetList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []ImageSet `json:"items"`
}
