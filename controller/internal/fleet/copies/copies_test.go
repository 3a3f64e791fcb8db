package copies

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/fleet/link"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// target is a member cluster that does not allow the namespace forbidden.
type target struct {
	cluster client.WithWatch
	reports chan []v1alpha1.CopyStatus
}

func (c target) Connect(context.Context) (client.WithWatch, error) { return c.cluster, nil }

func (target) Allow(set link.Assignment) error {
	if set.Namespace == "forbidden" {
		return errors.New("not here")
	}
	return nil
}

func (c target) Report(_ context.Context, statuses []v1alpha1.CopyStatus, _ error) {
	c.reports <- statuses
}

func assignment(namespace, name string) link.Assignment {
	spec := &v1alpha1.ImageSetSpec{Images: []string{"reg.example/a", "reg.example/b"}}
	return link.Assignment{Namespace: namespace, Name: name, Revision: "r1", Spec: spec}
}

func pass(t *testing.T, cluster client.Client, wanted ...link.Assignment) []v1alpha1.CopyStatus {
	statuses, _, err := reconcileAll(t.Context(), cluster, target{}, wanted)
	require.NoError(t, err)
	return statuses
}

// stored returns the set shop/NAME, or nil if there is none.
func stored(t *testing.T, cluster client.Client, name string) *v1alpha1.ImageSet {
	set := &v1alpha1.ImageSet{}
	err := cluster.Get(t.Context(), client.ObjectKey{Namespace: "shop", Name: name}, set)
	if apierrors.IsNotFound(err) {
		return nil
	}
	require.NoError(t, err)
	return set
}

func TestACopyIsCreatedRepairedAndDeleted(t *testing.T) {
	cluster := fixture.Cluster(t)
	wanted := assignment("shop", "set")
	status := pass(t, cluster, wanted)[0]
	assert.Equal(t, v1alpha1.CopyStatus{Set: "shop/set", Revision: "r1", State: v1alpha1.StatePending, Lacks: []int{0, 1}}, status)

	edited := stored(t, cluster, "set")
	edited.Spec.Images = []string{"reg.example/other"}
	edited.Labels = nil
	require.NoError(t, cluster.Update(t.Context(), edited))
	pass(t, cluster, wanted)
	set := stored(t, cluster, "set")
	assert.True(t, matches(set, wanted), "the edit was not undone")

	set.Status.Images = []v1alpha1.ImageStatus{{Image: "reg.example/a", Copies: 1}}
	set.Status.Conditions = []metav1.Condition{
		{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: "Fetching", ObservedGeneration: set.Generation},
	}
	require.NoError(t, cluster.Status().Update(t.Context(), set))
	status = pass(t, cluster, wanted)[0]
	assert.Equal(t, "Fetching", status.State)
	assert.Equal(t, []int{1}, status.Lacks)

	assert.Empty(t, pass(t, cluster, link.Assignment{Namespace: "shop", Name: "set"}))
	assert.Equal(t, set, stored(t, cluster, "set"), "an assignment without a spec leaves the copy as it is")
	pass(t, cluster)
	assert.Nil(t, stored(t, cluster, "set"))
}

func TestWhatAMemberRefuses(t *testing.T) {
	cluster := fixture.Cluster(t, &v1alpha1.ImageSet{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "own"}})
	own := stored(t, cluster, "own")
	placing := assignment("shop", "placing")
	placing.Spec.Placement = &v1alpha1.Placement{}
	statuses := pass(t, cluster, assignment("shop", "own"), assignment("forbidden", "set"), placing)
	for i, want := range []string{"of its own", "not here"} {
		assert.EqualValues(t, api.CodeCopyRefused, statuses[i].State)
		assert.Contains(t, statuses[i].Message, want)
	}
	assert.Nil(t, stored(t, cluster, "placing").Spec.Placement)
	pass(t, cluster)
	assert.Equal(t, own, stored(t, cluster, "own"), "a set of the member's own is neither changed nor deleted")
}

func TestPassesFollowNewOrdersAndHeartbeats(t *testing.T) {
	cluster := fixture.Cluster(t)
	synctest.Test(t, func(t *testing.T) {
		member := target{cluster, make(chan []v1alpha1.CopyStatus, 100)}
		reconciler := New()
		go reconciler.Run(t.Context(), member)
		time.Sleep(time.Hour)
		assert.Empty(t, member.reports, "there are no orders")

		reconciler.SetOrders(&link.Orders{Revision: "1", Heartbeat: time.Minute, Sets: []link.Assignment{assignment("shop", "set")}})
		synctest.Wait()
		require.Len(t, member.reports, 1)
		time.Sleep(90 * time.Second)
		assert.GreaterOrEqual(t, len(member.reports), 2)

		reconciler.SetOrders(nil)
		time.Sleep(time.Hour)
		assert.NotNil(t, stored(t, cluster, "set"), "a member that loses its hub keeps its copies")
	})
}
