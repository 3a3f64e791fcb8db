package usage

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

func TestFactor(t *testing.T) {
	const invalid, over = api.CodeInvalidReplicationFactor, api.CodeOverCap
	for _, tc := range []struct {
		text, limit string
		want        int
		code        api.Code
	}{
		{"2", "0", 2, ""}, {" 5\n", "0", 5, ""}, {"All", "0", api.AllPeers, ""}, {"4", "4", 4, ""},
		{"all", "4", 4, over}, {"5", "4", 4, over},
		{"", "0", 0, invalid}, {"0", "0", 0, invalid}, {"-1", "0", 0, invalid}, {"2.5", "0", 0, invalid},
		{"99999999999999999999", "0", 0, invalid},
		{"two", "4", 0, invalid}, {"two", "2", 2, invalid},
	} {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{FactorAnnotation: tc.text}}}
		a := newAllowance(namespace, fixture.Settings(t, "namespaceCaps: {copies: "+tc.limit+"}").Get())
		assert.Equal(t, tc.want, a.factor, tc.text)
		if tc.code == "" {
			assert.Empty(t, a.Problems, tc.text)
		} else if assert.Len(t, a.Problems, 1, tc.text) {
			assert.Equal(t, tc.code, a.Problems[0].Code)
			assert.Contains(t, a.Problems[0].Message, FactorAnnotation)
		}
	}
}

func TestWhoGoesFirstUnderACap(t *testing.T) {
	// Each image's tag is the digit of its digest, and it has 100 bytes. The inventory has no peers, so each is charged for one replica.
	var rows []api.Image
	for _, digit := range strings.Fields("1 2 3 4 5") {
		rows = append(rows, api.Image{Name: app + ":" + digit, Digest: fixture.Digest(digit), Size: 100})
	}
	set := func(name string, created int64, digits ...string) *v1alpha1.ImageSet {
		s := &v1alpha1.ImageSet{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, CreationTimestamp: metav1.Unix(created, 0)}}
		for _, digit := range digits {
			s.Spec.Images = append(s.Spec.Images, app+":"+digit)
			status := v1alpha1.ImageStatus{Image: app + ":" + digit, Digest: fixture.Digest(digit), SizeBytes: 100}
			s.Status.Images = append(s.Status.Images, status)
		}
		return s
	}
	index := &Index{}
	for _, object := range []client.Object{
		set("a-newer", 2, "1", "5"), set("b-older", 1, "3", "2"), fixture.Pod("p", app+":5", ""), fixture.Pod("q", app+":unknown", ""),
		fixture.Deployment(fixture.Pod("", app+":4", "").Spec),
	} {
		index.Update(nil, object)
	}
	for _, tc := range []struct {
		bytes, pinned string
		silent        []string
	}{
		{"500", "unknown 5 4 3 2 1 5", nil}, {"499", "unknown 5 4 3 2 5", nil}, {"300", "unknown 5 4 3 5", nil},
		{"200", "5 4 5", nil}, {"200", "unknown 5 4 5", []string{"n1"}}, {"99", "", nil},
	} {
		demands := Demands{
			Index: index, Cache: fixture.Cluster(t), Settings: fixture.Settings(t, "namespaceCaps: {bytes: "+tc.bytes+"}"),
			Inventory: latest(api.Images{Images: rows, Silent: tc.silent}),
		}
		var pinned []string
		allowance := demands.Of(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}})
		for _, demand := range allowance.Demands {
			if !demand.OverCap {
				pinned = append(pinned, demand.Image.Tag)
			}
		}
		assert.Equal(t, tc.pinned, strings.Join(pinned, " "), tc.bytes)
		assert.Equal(t, tc.bytes == "500", len(allowance.Problems) == 0, tc.bytes)
	}
}

func TestPrePullPodsPinNothingButGetDerivedPullSecrets(t *testing.T) {
	pod := fixture.Pod("p", app, "")
	pod.Labels = map[string]string{v1alpha1.PrePullLabel: "uid"}
	pod.Spec.ImagePullSecrets = []corev1.LocalObjectReference{{Name: "regcred"}}
	daemons := &appsv1.DaemonSet{ObjectMeta: pod.ObjectMeta}
	daemons.Spec.Template = corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
	assert.Empty(t, demandsOf(t, pod, daemons))
	demands := Demands{Index: &Index{}, Settings: fixture.Settings(t)}
	demands.Index.Update(nil, pod)
	assert.Len(t, demands.RepositoriesUsing("shop", "regcred"), 1)
}
