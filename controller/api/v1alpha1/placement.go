package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// ConditionPlaced is true when a set's placement has found the clusters that it asks for.
const ConditionPlaced = "Placed"

const (
	// PlacedLabel marks a member's copy of a hub's set.
	PlacedLabel = "kuik-mesh.io/placed"
	// RevisionAnnotation on that copy identifies the spec that the hub assigned.
	RevisionAnnotation = "kuik-mesh.io/revision"
	// ClusterLabel lets a cluster selector match a member's name. It is not stored on the MemberCluster.
	ClusterLabel = "kuik-mesh.io/cluster"
)

// Placement assigns a set to members of this hub.
type Placement struct {
	// ClusterSelector selects among the accepted members, by their labels and by kuik-mesh.io/cluster, their name.
	// The default selects all.
	ClusterSelector metav1.LabelSelector `json:"clusterSelector,omitzero"`
	// NumberOfClusters limits the set to so many clusters: those with the most free cache space, which then keep it.
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=1000
	NumberOfClusters int `json:"numberOfClusters,omitempty"`
	// Overrides change the set for some clusters. They apply in order, so the last that sets a field wins.
	// +kubebuilder:validation:MaxItems=16
	Overrides []Override `json:"overrides,omitempty"`
}

// Override changes a set for some clusters.
//
// +kubebuilder:validation:XValidation:rule="!(has(self.prePull) && has(self.noPrePull) && self.noPrePull)",message="give prePull or noPrePull, not both"
type Override struct {
	// ClusterSelector selects the clusters that the override applies to. The default selects all.
	ClusterSelector metav1.LabelSelector `json:"clusterSelector,omitzero"`
	// Replicas replaces the set's replicas.
	// +kubebuilder:validation:Schemaless
	// +kubebuilder:validation:XIntOrString
	// +kubebuilder:validation:XValidation:rule="type(self) == string ? self == 'all' : self >= 1 && self <= 100000",message="give a whole number from 1, or all"
	Replicas *intstr.IntOrString `json:"replicas,omitempty"`
	// PrePull replaces the set's pre-pull.
	PrePull *PrePull `json:"prePull,omitempty"`
	// NoPrePull turns the set's pre-pull off.
	NoPrePull bool `json:"noPrePull,omitempty"`
	// Registry replaces the registry in every image's name: HOST[:PORT][/PATH].
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=200
	Registry string `json:"registry,omitempty"`
}

// ClusterStatus is the state of a set on one member.
type ClusterStatus struct {
	// +required
	Name string `json:"name"`
	// +required
	Ready bool `json:"ready"`
	// State is Ready, Pending, Unknown, or the reason that the member's copy gives.
	State   string `json:"state"`
	Message string `json:"message,omitempty"`
	// Digests are those of the set's images that the member is known to have.
	Digests []string `json:"digests,omitempty"`
}

// The states that the hub gives a set on a member, when it has no current report from that member.
const (
	// StateUnknown means that the member has stopped reporting.
	StateUnknown = "Unknown"
	// StatePending means that the member has not yet reported on the current revision of the set.
	StatePending = "Pending"
)
