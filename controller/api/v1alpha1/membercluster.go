package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// Mode says who writes a member's copies of the hub's sets.
type Mode string

// The modes.
const (
	ModePull Mode = "Pull" // the member, which only dials out
	ModePush Mode = "Push" // the hub, with a kubeconfig
)

// MemberCluster is a cluster that has joined this hub. Placements select it by its labels.
//
// +kubebuilder:object:generate=false
// +kubebuilder:resource:scope=Cluster
// +kubebuilder:subresource:status
// +kubebuilder:validation:XValidation:rule="self.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')",message="a cluster's name is up to 63 lower-case letters, digits and dashes"
// +kubebuilder:printcolumn:name=Accepted,type=boolean,JSONPath=`.spec.accepted`
// +kubebuilder:printcolumn:name=Mode,type=string,JSONPath=`.spec.mode`
// +kubebuilder:printcolumn:name=Ready,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].status`
// +kubebuilder:printcolumn:name=Reason,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].reason`
// +kubebuilder:printcolumn:name=Health,type=string,JSONPath=`.status.vitals.health`
// +kubebuilder:printcolumn:name=Peers,type=integer,JSONPath=`.status.vitals.peers`
// +kubebuilder:printcolumn:name=Free,type=string,JSONPath=`.status.vitals.free`
// +kubebuilder:printcolumn:name=Heartbeat,type=date,JSONPath=`.status.lastHeartbeat`
// +kubebuilder:printcolumn:name=Version,type=string,JSONPath=`.status.vitals.version`,priority=1
// +kubebuilder:printcolumn:name=Key,type=string,JSONPath=`.spec.key`,priority=1
type MemberCluster struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	// +required
	Spec   MemberClusterSpec   `json:"spec"`
	Status MemberClusterStatus `json:"status,omitzero"`
}

// MemberClusterSpec holds the choices of the hub's operator about one member.
type MemberClusterSpec struct {
	// Accepted must be true before the member gets anything from the hub.
	// +kubebuilder:default=false
	Accepted bool `json:"accepted"`
	// Mode says who writes the member's sets: the member (Pull), or the hub (Push).
	// +kubebuilder:validation:Enum=Pull;Push
	// +kubebuilder:default=Pull
	Mode Mode `json:"mode,omitempty"`
	// KubeconfigSecret, for Push, names a Secret in the hub's own namespace with the key kubeconfig. The default is NAME-kubeconfig.
	// +kubebuilder:validation:MaxLength=253
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$`
	KubeconfigSecret string `json:"kubeconfigSecret,omitempty"`
	// Key is the SHA-256 of the member's public key. Joining sets it.
	// +kubebuilder:validation:Pattern=`^([0-9a-f]{64})?$`
	Key string `json:"key,omitempty"`
}

// MemberClusterStatus holds the member's last report.
// ---
// It is also how a report gets from the controller pod that received it to the leader. Each writer patches only its own fields.
type MemberClusterStatus struct {
	// LastHeartbeat is when the member last reported, by the hub's clock.
	LastHeartbeat *metav1.Time `json:"lastHeartbeat,omitempty"`
	Vitals        Vitals       `json:"vitals,omitzero"`
	// Sets has the state of the member's copy of each set that is placed on it.
	Sets []CopyStatus `json:"sets,omitempty"`
	// PushError is why the hub cannot use the member's API server.
	PushError string `json:"pushError,omitempty"`
	// Conditions has Ready, which is true while the member is accepted and reports.
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Vitals is what a member reports about itself.
// ---
// No field has omitempty, so that a merge patch replaces every one.
type Vitals struct {
	Version string `json:"version"`
	Mode    Mode   `json:"mode"`
	// Labels are those that the member now asks for. Selectors do not see them.
	Labels string `json:"labels"`
	// Health is ok, degraded or failing.
	Health string `json:"health"`
	// Peers counts the live peers.
	Peers int `json:"peers"`
	// CapacityBytes is the sum of their capacities.
	CapacityBytes int64 `json:"capacityBytes"`
	// FreeBytes is what they could store without evicting a wanted replica.
	FreeBytes int64 `json:"freeBytes"`
	// Free is the same size with a unit, for kubectl's table.
	Free     string          `json:"free"`
	Problems []MemberProblem `json:"problems"`
}

// MemberProblem is a problem of a member's mesh.
type MemberProblem struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// CopyStatus is the state of a member's copy of one set.
type CopyStatus struct {
	// Set is NAMESPACE/NAME.
	Set string `json:"set"`
	// Revision identifies the spec that the other fields describe.
	Revision string `json:"revision"`
	// State is Ready, or the reason why the copy is not ready.
	State   string `json:"state"`
	Message string `json:"message,omitempty"`
	// Lacks has the positions, in that revision's list, of the images that the member does not have.
	Lacks []int `json:"lacks,omitempty"`
}

// MemberClusterList is a list of MemberCluster.
//
// +kubebuilder:object:generate=false
type MemberClusterList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []MemberCluster `json:"items"`
}
