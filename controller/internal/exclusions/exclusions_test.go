package exclusions

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/api/v1alpha1"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/webhook"
)

const (
	badGateway = `failed to resolve reference "localhost:7439/reg.example/app:v1": unexpected status code [manifests v1]: 502 Bad Gateway`
	refused    = `failed to resolve reference "localhost:7439/reg.example/app:v1": ` +
		`pull access denied, repository does not exist or may require authorization`
	notHTTPS = `pinging container registry localhost:7439: Get "https://localhost:7439/v2/": http: server gave HTTP response to HTTPS client`
)

type world struct {
	*Learner
	t       *testing.T
	cluster client.Client
	peerPod *corev1.Pod
	peers   peers.Tracker
}

func newWorld(t *testing.T) *world {
	settings := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "settings"}}
	w := &world{t: t, peerPod: fixture.Pod("peer", "", "")}
	w.peerPod.Status.PodIP = "192.0.2.1"
	w.peerPod.Status.Conditions = []corev1.PodCondition{
		{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()},
	}
	w.cluster = fixture.Cluster(t, settings, w.peerPod)
	w.peers.Update(nil, w.peerPod)
	w.Learner = NewLearner(Config{
		List: &List{}, Client: w.cluster, Settings: client.ObjectKeyFromObject(settings),
		Events: events.NewFakeRecorder(10), Log: slog.New(slog.DiscardHandler),
	})
	time.Sleep(time.Second)
	go func() { _ = w.Run(t.Context()) }()
	return w
}

// failOver has a pod of the given age fail to pull from the mesh, and then run from its registry or fail there too.
func (w *world) failOver(message string, age time.Duration, runs bool) {
	pod := fixture.Pod("p", "reg.example/app:v1", map[bool]string{true: "id"}[runs])
	pod.UID = uuid.NewUUID()
	pod.Annotations = map[string]string{webhook.RescuesAnnotation: `{"app": {"moves": 1}}`}
	pod.Status.StartTime = new(metav1.NewTime(time.Now().Add(-age)))
	move := webhook.Move{Container: "app", Original: "reg.example/app:v1"}
	w.ObserveFailover(w.t.Context(), pod, move, w.peers.On("node1"), fixture.Endpoint, message)
	w.ObservePod(pod)
	synctest.Wait()
	require.NoError(w.t, w.cluster.Get(w.t.Context(), client.ObjectKeyFromObject(w.peerPod), w.peerPod))
	w.peers.Update(nil, w.peerPod)
}

func (w *world) excluded(image string, hasSecrets bool) bool {
	return w.config.List.Reason(fixture.Image(w.t, image).Repository, hasSecrets, false) != ""
}

func (w *world) hold(image string) *v1alpha1.CachedImage {
	cached := &v1alpha1.CachedImage{Spec: v1alpha1.CachedImageSpec{Image: image}}
	cached.Status.Holders = []string{"node1"}
	w.config.List.ObserveImage(nil, cached)
	return cached
}

func TestAnExclusionShrinksAsTheMeshGetsImages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		w.failOver(badGateway, 0, false)
		require.False(t, w.excluded("reg.example/app", false), "in an outage the runtime fails too")
		w.failOver(badGateway, time.Minute, true)
		require.False(t, w.excluded("reg.example/app", false), "the peer came after the pod")

		w.failOver(badGateway, 0, true)
		assert.True(t, w.excluded("reg.example/other", true))
		assert.False(t, w.excluded("nginx", false))
		assert.False(t, w.peers.On("node1").Excluded())
		var settings corev1.ConfigMap
		var otherPod List
		require.NoError(t, w.cluster.Get(t.Context(), w.config.Settings, &settings))
		otherPod.Load(&settings)
		assert.Equal(t, w.config.List.entries, otherPod.entries)

		w.hold("reg.example/other:v1")
		assert.False(t, w.excluded("reg.example/third", false))
		assert.True(t, w.excluded("reg.example/app", false))
		held := w.hold("reg.example/app:v0")
		assert.False(t, w.excluded("reg.example/app", false))
		w.config.List.ObserveImage(held, nil)
		assert.True(t, w.excluded("reg.example/app", false))
		time.Sleep(longTTL + time.Second)
		assert.False(t, w.excluded("reg.example/app", false))
	})
}

func TestACredentialThatOnlyTheNodeHas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		w.hold("reg.example/app:v1")
		w.failOver(refused, 0, true)
		assert.True(t, w.excluded("reg.example/app", false))
		assert.False(t, w.excluded("reg.example/app", true), "a pod with a pull secret brings its own")
		time.Sleep(shortTTL + time.Second)
		assert.False(t, w.excluded("reg.example/app", false))
	})
}

func TestCloudRegistriesWaitForProof(t *testing.T) {
	const onECR, onGAR, onACR = "123456789012.dkr.ecr.eu-west-1.amazonaws.com/app", "europe-docker.pkg.dev/p/r/app", "shop.azurecr.io/app"
	w := &world{t: t, Learner: &Learner{config: Config{List: &List{}}}}
	assert.True(t, w.excluded(onECR, false))
	assert.False(t, w.excluded(onECR, true) || w.excluded("public.ecr.aws/a/b", false) || w.excluded(onGAR, false))
	assert.Empty(t, w.config.List.Reason(fixture.Image(t, onECR).Repository, false, true), "the peers have the plugin")

	w.config.List.ObserveNode(&corev1.Node{Spec: corev1.NodeSpec{ProviderID: "gce://project/zone/node"}})
	assert.True(t, w.excluded(onGAR, false))
	assert.False(t, w.excluded(onACR, false))
	w.hold(onGAR + ":v1")
	assert.False(t, w.excluded(onGAR, false), "it has turned out to be public")
}

func TestANodeWhoseRuntimeCannotUseTheEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t)
		w.failOver(notHTTPS, 0, true)
		require.True(t, w.peers.On("node1").Excluded())
		assert.False(t, w.excluded("reg.example/app", false), "the registry is not to blame")

		restarted := w.peerPod.DeepCopy()
		restarted.Status.Conditions[0].LastTransitionTime.Time = time.Now().Add(time.Second)
		w.peers.Update(nil, restarted)
		assert.False(t, w.peers.On("node1").Excluded())
		w.peers.Update(nil, w.peerPod)
		time.Sleep(shortTTL)
		assert.False(t, w.peers.On("node1").Excluded())
	})
	for message, want := range map[string]bool{
		`failed to do request: Head "http://localhost:7439/v2/a/manifests/v1": dial tcp 127.0.0.1:7439: connect: connection refused`: true,
		`failed to do request: Head \"http://localhost:7439/v2/a/manifests/v1\": proxyconnect tcp: dial tcp 192.0.2.1:3128: timeout`: true,
		`failed to do request: Head "http://localhost:7439/v2/a/manifests/v1": net/http: timeout awaiting response headers`:          false,
		`reading manifest v1 in localhost:7439/reg.example/a: Head "https://reg.example/v2/": dial tcp: connection refused`:          false,
	} {
		assert.Equal(t, want, endpointUnreachable(fixture.Endpoint, message), message)
	}
}
