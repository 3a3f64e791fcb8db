package poll

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/shards"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// world is the mesh and everything that a poll is passed to. Only the Poller's goroutine uses it until that has ended.
type world struct {
	began time.Time
	// The mesh takes cost to list its images, leaves out the silent peers, and fails from downAt on.
	cost, downAt time.Duration
	silent       []string
	waiting      bool
	// old means that the peers cannot report their shards, and unfinished that the shards have not all been read.
	old, unfinished bool
	// polls has the second at which each poll began, and changes counts the calls of InventoryChanged.
	polls   []int
	changes int
}

func (w *world) Read(context.Context, []usage.Demand) (*peers.Inventory, bool, error) {
	w.polls = append(w.polls, int(time.Since(w.began).Seconds()))
	if w.downAt > 0 && time.Since(w.began) >= w.downAt {
		return nil, false, errors.New("down")
	}
	if w.old {
		return nil, false, shards.ErrOldPeers
	}
	return &peers.Inventory{}, w.unfinished, nil
}

func (*world) Status(context.Context) (api.Status, error) { return api.Status{}, nil }

func (w *world) Images(context.Context) (api.Images, error) {
	time.Sleep(w.cost)
	return api.Images{Silent: w.silent}, nil
}

func (w *world) InventoryChanged()                                           { w.changes++ }
func (w *world) Plan(context.Context, []usage.Demand, *peers.Inventory) bool { return w.waiting }
func (*world) All(context.Context) ([]usage.Demand, error)                   { return nil, nil }
func (*world) Problems() map[string]string                                   { return nil }
func (*world) Wait()                                                         {}
func (*world) Sync(context.Context, *peers.Inventory, []usage.Demand, map[string]string) error {
	return nil
}

// run polls for a span of virtual time, and notifies Wake after each of wakes. It returns the last inventory.
func (w *world) run(t *testing.T, span time.Duration, wakes ...time.Duration) *peers.Inventory {
	var inventory peers.LatestInventory
	synctest.Test(t, func(t *testing.T) {
		w.began = time.Now()
		poller := &Poller{
			Shards: w, Mesh: w, Usage: w, Pins: w, ImageSets: w, Prefetcher: w, CachedImages: w,
			Peers: &peers.Tracker{}, Inventory: &inventory,
			Wake: loop.NewSignal(), Dependents: &DependentCounter{Settings: fixture.Settings(t, "enabled: true")},
		}
		for _, after := range wakes {
			time.AfterFunc(after, poller.Wake.Notify)
		}
		ctx, cancel := context.WithTimeout(t.Context(), span+time.Millisecond)
		defer cancel()
		require.NoError(t, poller.Run(ctx))
	})
	return inventory.Load()
}

func TestTheIntervalDoublesUntilSomethingChanges(t *testing.T) {
	w := &world{}
	w.run(t, 103*time.Second, 100*time.Second)
	assert.Equal(t, []int{0, 1, 3, 7, 15, 31, 61, 91, 100, 101, 103}, w.polls)
	assert.Equal(t, 2*len(w.polls), w.changes)
}

func TestAWaitingPrefetchOrAnUnfinishedReadKeepsTheIntervalShort(t *testing.T) {
	for _, w := range []*world{{waiting: true}, {unfinished: true}} {
		w.run(t, 3*time.Second)
		assert.Equal(t, []int{0, 1, 2, 3}, w.polls)
	}
}

func TestASlowCensusLengthensTheIntervalApartFromItsWaitForASilentPeer(t *testing.T) {
	w := &world{old: true, cost: 2 * time.Second, waiting: true}
	w.run(t, 30*time.Second, 5*time.Second)
	assert.Equal(t, []int{0, 22}, w.polls)

	w = &world{old: true, cost: 2 * time.Second, waiting: true, silent: []string{"n1"}}
	assert.True(t, w.run(t, 8*time.Second).Partial)
	assert.Equal(t, []int{0, 3, 6}, w.polls)

	w = &world{old: true, cost: silenceTime + 2*time.Second, waiting: true, silent: []string{"n1"}}
	w.run(t, 31*time.Second)
	assert.Equal(t, []int{0, 25}, w.polls)
}

func TestTheInventoryBecomesStaleWhenPollsKeepFailing(t *testing.T) {
	assert.False(t, (&world{downAt: time.Second}).run(t, staleAfter).Stale)
	assert.True(t, (&world{downAt: time.Second}).run(t, 2*staleAfter).Stale)
}

func TestDependentsAreReportedWhenTheirCountChanges(t *testing.T) {
	configMap := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}}
	rewritten := fixture.Pod("rewritten", fixture.Endpoint+"/reg.example/app", "")
	cluster := fixture.Cluster(t, configMap, rewritten, fixture.Pod("plain", "nginx", ""))
	recorder := events.NewFakeRecorder(10)
	counter := &DependentCounter{
		Cache: cluster, Settings: fixture.Settings(t, "enabled: false"), Events: recorder, Log: slog.New(slog.DiscardHandler),
	}
	counter.Settings.Key = client.ObjectKeyFromObject(configMap)
	counter.report(t.Context())
	counter.report(t.Context())
	require.NoError(t, cluster.Delete(t.Context(), rewritten))
	counter.report(t.Context())
	require.Len(t, recorder.Events, 2)
	assert.Contains(t, <-recorder.Events, "depend on the mesh: 1.")
	assert.Contains(t, <-recorder.Events, "depend on the mesh: 0.")
}
