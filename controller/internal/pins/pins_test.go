package pins

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/transform"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// flakyMesh can be down, and can forget.
type flakyMesh struct {
	mu     sync.Mutex
	down   bool
	sets   map[string][]api.Pin
	writes int
}

func (m *flakyMesh) Pins(context.Context) (all api.PinSets, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for owner, pins := range m.sets {
		all.Sets = append(all.Sets, api.PinSet{Owner: owner, Pins: slices.Clone(pins)})
	}
	return all, nil
}

func (m *flakyMesh) SetPins(_ context.Context, set api.PinSet) (api.PinSet, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.down {
		return set, errors.New("down")
	}
	m.writes++
	m.sets[set.Owner] = set.Pins
	if len(set.Pins) == 0 {
		delete(m.sets, set.Owner)
	}
	return set, nil
}

// after lets time pass, and then looks at the mesh or changes it.
func (m *flakyMesh) after(pause time.Duration, do func()) {
	time.Sleep(pause)
	synctest.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	do()
}

func newReconciler(mesh Mesh, demands *usage.Demands, recorder events.EventRecorder) *Reconciler {
	return New(Config{
		Mesh: mesh, Usage: demands, Cache: demands.Cache, Settings: demands.Settings, Inventory: demands.Inventory,
		Events: recorder, Log: slog.New(slog.DiscardHandler),
	})
}

func TestPinsFollowTheCluster(t *testing.T) {
	shop := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop", Annotations: map[string]string{usage.FactorAnnotation: "2"}}}
	retained := &v1alpha1.CachedImage{ObjectMeta: metav1.ObjectMeta{Name: "r"}, Spec: v1alpha1.CachedImageSpec{Image: "redis", Retain: true}}
	cluster := fixture.Cluster(t, shop, retained)
	synctest.Test(t, func(t *testing.T) {
		byHand := []api.Pin{{Image: "a.example/b:c"}}
		mesh := &flakyMesh{sets: map[string][]api.Pin{"cli": byHand, "namespace/deleted": byHand}}
		recorder := events.NewFakeRecorder(10)
		demands := &usage.Demands{Index: &usage.Index{}, Cache: cluster, Settings: fixture.Settings(t), Inventory: &peers.LatestInventory{}}
		reconciler := newReconciler(mesh, demands, recorder)
		go func() { assert.NoError(t, reconciler.Run(t.Context())) }()

		pod := fixture.Pod("app", "nginx:1", "docker.io/library/nginx@"+fixture.Digest("a"))
		demands.Index.Update(nil, pod)
		demands.Index.Update(nil, fixture.Deployment(pod.Spec))
		reconciler.NamespaceChanged("shop")
		want := map[string][]api.Pin{
			"cli": byHand, "retain": {{Image: "docker.io/library/redis:latest"}},
			"namespace/shop": {
				{Image: "docker.io/library/nginx:1", Copies: 2}, {Image: "docker.io/library/nginx@" + fixture.Digest("a"), Copies: 2},
			},
		}
		mesh.after(0, func() { assert.Equal(t, want, mesh.sets) })
		mesh.after(auditInterval, func() { mesh.writes = 0 })
		mesh.after(time.Hour, func() { assert.Zero(t, mesh.writes, "nothing changed") })

		mesh.after(0, func() { delete(mesh.sets, "namespace/shop") })
		mesh.after(auditInterval, func() { assert.Equal(t, want, mesh.sets, "lost pins come back") })

		mesh.after(0, func() { mesh.down = true })
		shop.Annotations[usage.FactorAnnotation] = "many"
		require.NoError(t, cluster.Update(t.Context(), shop))
		demands.Index.Update(pod, nil)
		reconciler.NamespaceChanged("shop")
		mesh.after(time.Minute, func() { mesh.down = false })
		mesh.after(backoff.Max, func() { assert.Equal(t, []api.Pin{{Image: "docker.io/library/nginx:1"}}, mesh.sets["namespace/shop"]) })
		require.Len(t, recorder.Events, 1)
		assert.Contains(t, <-recorder.Events, `Warning InvalidReplicationFactor The annotation kuik-mesh.io/replication-factor is "many"`)
	})
}

func TestPinsKeepToTheCap(t *testing.T) {
	cluster := fixture.Cluster(t, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}})
	synctest.Test(t, func(t *testing.T) {
		var sizes peers.LatestInventory
		fits := []api.Pin{{Image: "a.example/small:v1", Copies: 1}}
		mesh := &flakyMesh{sets: map[string][]api.Pin{"namespace/shop": fits}}
		recorder := events.NewFakeRecorder(10)
		capped := fixture.Settings(t, "namespaceCaps: {copies: 1, bytes: 1Ki}")
		demands := &usage.Demands{Index: &usage.Index{}, Cache: cluster, Settings: capped, Inventory: &sizes}
		demands.Index.Update(nil, fixture.Pod("small", "a.example/small:v1", ""))
		demands.Index.Update(nil, fixture.Pod("large", "a.example/large:v1", ""))
		reconciler := newReconciler(mesh, demands, recorder)
		go func() { assert.NoError(t, reconciler.Run(t.Context())) }()
		mesh.after(time.Minute, func() { assert.Zero(t, mesh.writes, "a new leader waits for the sizes") })

		sizes.Store(peers.NewInventory(api.Images{Images: []api.Image{
			{Name: "a.example/small:v1", Digest: fixture.Digest("a"), Size: 100},
			{Name: "a.example/large:v1", Digest: fixture.Digest("b"), Size: 1000},
		}}, api.Status{}))
		reconciler.InventoryChanged()
		mesh.after(0, func() { require.Len(t, recorder.Events, 1) })
		assert.Contains(t, <-recorder.Events,
			"Warning OverCap Images that do not fit: 1, such as a.example/large:v1. 100 B of the 1.0 KiB allowed")
		mesh.after(warnInterval/2, func() { assert.Equal(t, fits, mesh.sets["namespace/shop"]) })
		assert.Empty(t, recorder.Events)
		mesh.after(warnInterval, func() { assert.Len(t, recorder.Events, 1, "it is said again before Kubernetes forgets it") })
	})
}

func TestANewControllerKeepsWhatAnEarlierRevisionRan(t *testing.T) {
	cluster := fixture.Cluster(t, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}})
	synctest.Test(t, func(t *testing.T) {
		earlier := api.Pin{Image: "a.example/app:v1@" + fixture.Digest("a")}
		mesh := &flakyMesh{sets: map[string][]api.Pin{"namespace/shop": {earlier}}}
		demands := &usage.Demands{Index: &usage.Index{}, Cache: cluster, Settings: fixture.Settings(t), Inventory: &peers.LatestInventory{}}
		for replicas, revision := range []string{"1", "2"} {
			set := &appsv1.ReplicaSet{ObjectMeta: metav1.ObjectMeta{
				Namespace: "shop", Name: revision, Annotations: map[string]string{transform.RevisionAnnotation: revision},
				OwnerReferences: []metav1.OwnerReference{{UID: "app", Controller: new(true)}},
			}}
			set.Spec.Replicas = new(int32(replicas))
			set.Spec.Template.Spec = fixture.Pod("", "a.example/app:v"+revision, "").Spec
			demands.Index.Update(nil, set)
		}
		reconciler := newReconciler(mesh, demands, events.NewFakeRecorder(10))
		reconciler.NamespaceChanged("shop") // before the mesh's pins have been read
		go func() { assert.NoError(t, reconciler.Run(t.Context())) }()
		mesh.after(time.Minute, func() {
			assert.Equal(t, []api.Pin{earlier, {Image: "a.example/app:v2"}}, mesh.sets["namespace/shop"])
			assert.Equal(t, 1, mesh.writes)
		})
	})
}
