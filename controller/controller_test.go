package controller

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/bootstrap"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/settings"
)

func TestABadConfigurationIsRefusedBeforeConnecting(t *testing.T) {
	const hubAddress = "hub.example:7443"
	for want, config := range map[string]Config{
		"not a label selector": {PeerSelector: "a in"},
		"give 1s to 50s":       {Hub: HubConfig{Listen: ":7443", Heartbeat: time.Minute}},
		"give HOST:PORT":       {Member: MemberConfig{Hub: "hub.example"}},
		"give Pull or Push":    {Member: MemberConfig{Hub: hubAddress, Mode: "pull"}},
		"not a cluster's name": {Member: MemberConfig{Hub: hubAddress, Mode: "Pull", Name: "Paris"}},
	} {
		assert.ErrorContains(t, Run(t.Context(), nil, config), want)
	}
}

func TestHandlersGetTheOldAndTheCurrentObject(t *testing.T) {
	first, second := fixture.Pod("p", "app:v1", ""), fixture.Pod("p", "app:v2", "")
	var changes [][2]*corev1.Pod
	var latest []client.Object
	for _, handler := range []toolscache.ResourceEventHandler{
		onChange(func(old, current *corev1.Pod) { changes = append(changes, [2]*corev1.Pod{old, current}) }),
		onAny(func(object client.Object) { latest = append(latest, object) }),
	} {
		handler.OnAdd(first, false)
		handler.OnUpdate(first, second)
		handler.OnDelete(toolscache.DeletedFinalStateUnknown{Obj: second})
		handler.OnDelete(toolscache.DeletedFinalStateUnknown{})
	}
	assert.Equal(t, [][2]*corev1.Pod{{nil, first}, {first, second}, {second, nil}}, changes)
	assert.Equal(t, []client.Object{first, second, second}, latest)
}

// Pins are replaced whole, so a leader that acted on part of the cluster would unpin the rest.
func TestNothingRunsBeforeTheClusterAndTheSettingsAreRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var handlerSynced, ran atomic.Bool
		run := &runner{settings: &settings.Store{}, handlers: []toolscache.InformerSynced{handlerSynced.Load}}
		work := run.afterSync(func(context.Context) error {
			ran.Store(true)
			return nil
		})
		go func() { assert.NoError(t, work(t.Context())) }()
		hasRun := func() bool {
			time.Sleep(time.Minute)
			return ran.Load()
		}
		handlerSynced.Store(true)
		assert.False(t, hasRun(), "there are no settings")
		handlerSynced.Store(false)
		require.NoError(t, run.settings.Set("endpoint: "+fixture.Endpoint))
		assert.False(t, hasRun(), "a handler is behind")
		ready := run.readyCheck(&bootstrap.Reconciler{})
		require.ErrorContains(t, ready(nil), "have not been read yet")

		handlerSynced.Store(true)
		assert.True(t, hasRun())
		require.ErrorContains(t, ready(nil), "no certificate yet")
	})
}
