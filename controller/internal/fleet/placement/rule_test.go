package placement

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
)

func compile(t *testing.T, overrides ...v1alpha1.Override) (*Rule, error) {
	set := &v1alpha1.ImageSet{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "set"}}
	set.Spec = v1alpha1.ImageSetSpec{
		Images: []string{"reg.example/app"}, Refresh: "1h", PrePull: &v1alpha1.PrePull{}, Placement: &v1alpha1.Placement{Overrides: overrides},
	}
	set.Status.Images = []v1alpha1.ImageStatus{{Image: "reg.example/app", Digest: fixture.Digest("a")}}
	return Compile(set, fixture.Settings(t).Get().Policy)
}

func TestTheLastMatchingOverrideWins(t *testing.T) {
	edge := metav1.LabelSelector{MatchLabels: map[string]string{"tier": "edge"}}
	rule, err := compile(t, v1alpha1.Override{Registry: "first.example"},
		v1alpha1.Override{ClusterSelector: edge, Registry: "mirror.example/eu/", NoPrePull: true})
	require.NoError(t, err)
	plain, onEdge := rule.For(&Cluster{}), rule.For(&Cluster{Labels: edge.MatchLabels})
	pinned := "/app:latest@" + fixture.Digest("a")
	assert.Equal(t, &v1alpha1.ImageSetSpec{Images: []string{"first.example" + pinned}, PrePull: &v1alpha1.PrePull{}}, plain.Spec)
	assert.Equal(t, &v1alpha1.ImageSetSpec{Images: []string{"mirror.example/eu" + pinned}}, onEdge.Spec)
	assert.NotEqual(t, plain.Revision, onEdge.Revision)

	_, err = compile(t, v1alpha1.Override{Registry: "https://mirror.example"})
	require.ErrorContains(t, err, "overrides[0] is not valid")
}

func TestASetIsReadyWhenEveryClusterReportsTheCurrentRevisionReady(t *testing.T) {
	rule, err := compile(t)
	require.NoError(t, err)
	revision := rule.For(&Cluster{}).Revision
	reporting := func(revision, state string) *Cluster {
		return &Cluster{Name: "b", Copies: map[string]v1alpha1.CopyStatus{"shop/set": {Revision: revision, State: state}}}
	}
	for want, other := range map[string]*Cluster{
		"Ready":          reporting(revision, "Ready"),
		"Distributing":   reporting("older", "Ready"),
		"FetchFailed":    reporting(revision, "FetchFailed"),
		"ClusterUnknown": {Name: "b", Unavailable: "silent"},
	} {
		rule.set.Status.Conditions = nil
		rule.Apply([]*Cluster{reporting(revision, "Ready"), other}, &v1alpha1.ImageSetStatus{}, time.Now())
		assert.Equal(t, want, meta.FindStatusCondition(rule.set.Status.Conditions, v1alpha1.ConditionReady).Reason)
	}
}
