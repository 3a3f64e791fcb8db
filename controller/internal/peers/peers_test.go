package peers

import (
	"cmp"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func peerPod(name, node, ip string, ready corev1.ConditionStatus) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PodSpec{NodeName: node},
		Status: corev1.PodStatus{PodIP: ip, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: ready}}},
	}
}

func TestANodeStaysReadyThroughAnUpgrade(t *testing.T) {
	var tracker Tracker
	old, next := peerPod("old", "n", "127.0.0.1", corev1.ConditionTrue), peerPod("new", "n", "127.0.0.1", corev1.ConditionFalse)
	assert.True(t, tracker.Update(nil, old), "the node has gained a ready peer")
	assert.False(t, tracker.Update(nil, next))
	assert.Equal(t, Ready, tracker.On("n").State)
	assert.Len(t, tracker.Ready(), 1)
	tracker.Update(old, nil)
	assert.Equal(t, Starting, tracker.On("n").State)
	assert.False(t, tracker.AnyReady())
	tracker.Update(next, nil)
	assert.Equal(t, Absent, tracker.On("n").State)
}

func TestAPeerThatDoesNotAnswerIsPassedOver(t *testing.T) {
	var calls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if calls.Add(1) == 1 {
			panic(http.ErrAbortHandler)
		}
		_, _ = w.Write([]byte(`{"name": "b"}`))
	}))
	defer server.Close()
	ring, err := secret.Parse(secret.Generate())
	require.NoError(t, err)
	port := server.Listener.Addr().(*net.TCPAddr).Port
	mesh := Client{Tracker: &Tracker{}, StatusPort: port, Secret: func() secret.Ring { return ring }}
	_, err = mesh.Status(t.Context())
	require.ErrorContains(t, err, "no peer is ready")

	mesh.Tracker.Update(nil, peerPod("a", "a", "127.0.0.1", corev1.ConditionTrue))
	mesh.Tracker.Update(nil, peerPod("b", "b", "127.0.0.1", corev1.ConditionTrue))
	status, err := mesh.Status(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "b", status.Name)
	assert.Equal(t, "b", putLast(mesh.Tracker.Ready(), mesh.isAvoided)[0].Node)
}

func TestTheInventoryFindsAnImageByTagOrByAnyOfItsDigests(t *testing.T) {
	index, platform := "sha256:"+strings.Repeat("a", 64), "sha256:"+strings.Repeat("b", 64)
	inventory := NewInventory(api.Images{Images: []api.Image{
		{Name: "reg.example/app:v1", Digest: index, Manifests: []string{platform}, Holders: []string{"n1"}},
		{Name: "reg.example/app:stable", Digest: index},
	}}, api.Status{Peers: []api.Peer{{State: "alive"}, {State: "dead"}}})
	assert.Equal(t, 1, inventory.Peers)
	for name, want := range map[string]string{
		"reg.example/app:v1":              "reg.example/app:v1",
		"reg.example/app@" + platform:     "reg.example/app:v1",
		"reg.example/app:stable@" + index: "reg.example/app:stable",
		"reg.example/other@" + index:      "",
	} {
		image, err := ref.Parse(name)
		require.NoError(t, err)
		assert.Equal(t, want, cmp.Or(inventory.Find(image), &api.Image{}).Name, name)
		assert.Equal(t, want == "reg.example/app:v1", inventory.Holds(image), name)
		assert.False(t, (*Inventory)(nil).Holds(image))
	}
}
