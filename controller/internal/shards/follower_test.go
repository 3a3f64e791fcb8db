package shards

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kuik-mesh/kuik-mesh/controller/internal/fixture"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/peers"
	"github.com/kuik-mesh/kuik-mesh/controller/internal/usage"
	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

// fault is what is wrong with a played peer.
type fault int

const (
	hangs fault = iota + 1
	isOld
	hasNoRecords
	isAlone
)

// world plays a mesh, since a test cannot run thousands of peers. Each repository has one image.
type world struct {
	t        *testing.T
	follower *Follower
	tracker  peers.Tracker
	names    []string
	faults   map[string]fault
	demands  []usage.Demand
	// holder is the one that every image names.
	holder string
	// replicas is by repository, and owned has the repositories of each peer with its rank.
	replicas map[string]int
	owned    map[string]map[string]int

	mu sync.Mutex
	// requests is by peer, and sent counts the images in the replies.
	requests map[string]int
	sent     int
}

func repositoryName(i int) string { return fmt.Sprint("reg.example/app-", i) }

func play(t *testing.T, size, repositories int, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, holder: "n0", faults: map[string]fault{}, replicas: map[string]int{}, requests: map[string]int{}}
		w.follower = NewFollower(w, &w.tracker)
		for i := range size {
			w.start(fmt.Sprint("n", i))
		}
		for i := range repositories {
			w.replicas[repositoryName(i)] = 3
		}
		w.assign()
		time.Sleep(time.Hour)
		test(t, w)
	})
}

func podOn(node string) *corev1.Pod {
	ready := corev1.PodCondition{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: node}, Spec: corev1.PodSpec{NodeName: node},
		Status: corev1.PodStatus{PodIP: "127.0.0.1", Conditions: []corev1.PodCondition{ready}},
	}
}

func (w *world) start(node string) {
	w.names = append(w.names, node)
	w.tracker.Update(nil, podOn(node))
}

func (w *world) stop(node string) {
	w.names = slices.DeleteFunc(w.names, func(name string) bool { return name == node })
	w.tracker.Update(podOn(node), nil)
}

func (w *world) ownersOf(i int) []string {
	return rank.First(repositoryName(i), w.names, api.ShardOwners)
}

// assign gives the shards to their owners.
func (w *world) assign() {
	w.owned = map[string]map[string]int{}
	for repository := range w.replicas {
		for place, name := range rank.First(repository, w.names, api.ShardOwners) {
			if w.owned[name] == nil {
				w.owned[name] = map[string]int{}
			}
			w.owned[name][repository] = place
		}
	}
}

func (w *world) Shards(_ context.Context, peer peers.Peer, named ...string) (api.Shards, error) {
	fault := w.faults[peer.Node]
	if fault == hangs {
		time.Sleep(3 * time.Second)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.requests[peer.Node]++
	reply := api.Shards{Peers: len(w.names)}
	switch fault {
	case hangs:
		return api.Shards{}, errors.New("no answer")
	case isOld:
		return api.Shards{}, &api.Error{Status: http.StatusNotFound}
	case hasNoRecords:
		return reply, nil
	case isAlone:
		reply.Peers = 1
	}
	for repository, place := range w.owned[peer.Node] {
		replicas := min(w.replicas[repository], reply.Peers)
		shard := api.Shard{Repository: repository, Rank: place, Version: fmt.Sprint(replicas)}
		if slices.Contains(named, repository) {
			shard.Images = []api.Image{{Name: repository + ":v1", HolderCount: replicas, Holders: []string{w.holder}}}
			w.sent++
		}
		if len(named) == 0 || shard.Images != nil {
			reply.Shards = append(reply.Shards, shard)
		}
	}
	return reply, nil
}

// read reads after a pause, and again each second for as long as the Follower asks for that.
func (w *world) read(after time.Duration) *peers.Inventory {
	w.t.Helper()
	for range 20 {
		time.Sleep(after)
		inventory, unfinished, err := w.follower.Read(w.t.Context(), w.demands)
		require.NoError(w.t, err)
		if !unfinished {
			return inventory
		}
		after = time.Second
	}
	require.FailNow(w.t, "the Follower does not finish")
	return nil
}

// cost returns the requests and images since its last call, and the most requests to one peer.
func (w *world) cost() (requests, busiest, images int) {
	for _, count := range w.requests {
		requests += count
		busiest = max(busiest, count)
	}
	images = w.sent
	w.sent = 0
	clear(w.requests)
	return requests, busiest, images
}

func (w *world) replicasIn(inventory *peers.Inventory, i int) int {
	if row := inventory.Find(fixture.Image(w.t, repositoryName(i)+":v1")); row != nil {
		return row.Replicas()
	}
	return 0
}

func (w *world) demand(i int) {
	w.demands = append(w.demands, usage.Demand{Namespace: "shop", Image: fixture.Image(w.t, repositoryName(i)+":v1"), Pods: 1})
}

func TestALargeMeshCostsOnePeerLittleAndSendsOnlyWhatChanged(t *testing.T) {
	const size, repositories = 5000, 500
	play(t, size, repositories, func(t *testing.T, w *world) {
		inventory := w.read(0)
		assert.Len(t, inventory.Images, repositories)
		assert.Equal(t, size, inventory.Peers)
		assert.False(t, inventory.Partial)
		_, busiest, images := w.cost()
		assert.Equal(t, 2, busiest)
		assert.Equal(t, repositories, images, "each is read from one owner")

		w.replicas[repositoryName(7)] = 2
		assert.Equal(t, 2, w.replicasIn(w.read(maxAge), 7))
		requests, _, images := w.cost()
		assert.LessOrEqual(t, requests, repositories+size/20+2, "each source, and a twentieth of the pass")
		assert.Equal(t, 1, images)

		w.demand(repositories)
		w.read(time.Second)
		w.replicas[repositoryName(repositories)] = 1
		w.assign()
		assert.Equal(t, 1, w.replicasIn(w.read(time.Second), repositories), "a deploy is seen at once")
		requests, _, images = w.cost()
		assert.LessOrEqual(t, requests, 2*(minPassStep+3))
		assert.Equal(t, 1, images)
	})
}

func TestThePassFindsRepositoriesThatNoWorkloadNames(t *testing.T) {
	play(t, 1000, 0, func(t *testing.T, w *world) {
		inventory := w.read(0)
		for i := range 50 {
			w.replicas[repositoryName(i)] = 3
		}
		w.assign()
		for range passTime / maxAge {
			inventory = w.read(maxAge)
		}
		assert.Len(t, inventory.Images, 50)
	})
}

func TestAHolderThatStopsAnsweringIsLeftOutUntilGossipHasDecided(t *testing.T) {
	play(t, 4, 1, func(t *testing.T, w *world) {
		assert.Equal(t, 3, w.replicasIn(w.read(0), 0))
		w.faults[w.holder] = hangs
		assert.Equal(t, 2, w.replicasIn(w.read(time.Second), 0))
		assert.Equal(t, 3, w.replicasIn(w.read(2*detectionTime), 0), "the shard owners still list it")
	})
}

func TestARepositoryIsReadFromAnotherOwnerIfTheFirstIsUnfit(t *testing.T) {
	for name, fault := range map[string]fault{"silent": hangs, "old": isOld, "new": hasNoRecords, "isolated": isAlone} {
		for _, size := range []int{3, 200} {
			t.Run(fmt.Sprint(name, " of ", size), func(t *testing.T) {
				play(t, size, 2, func(t *testing.T, w *world) {
					w.holder = w.ownersOf(0)[1]
					w.read(0)
					first := w.ownersOf(0)[0]
					w.faults[first] = fault
					if fault == hasNoRecords {
						w.tracker.Update(nil, podOn(first))
					}
					w.replicas[repositoryName(0)] = 2
					inventory := w.read(maxAge)
					assert.Equal(t, 2, w.replicasIn(inventory, 0))
					assert.False(t, inventory.Partial)

					delete(w.replicas, repositoryName(0))
					w.assign()
					if fault == hasNoRecords {
						delete(w.faults, first)
					}
					assert.Len(t, w.read(maxAge).Images, 1, "and its removal is seen")
				})
			})
		}
	}
}

func TestTheImagesOfAPeerThatLeavesAreReadAtOnce(t *testing.T) {
	play(t, 1000, 1, func(t *testing.T, w *world) {
		w.read(0)
		w.stop("n0")
		w.replicas[repositoryName(0)] = 2
		assert.Equal(t, 2, w.replicasIn(w.read(time.Second), 0))
	})
}

func TestImagesStayWhileNoOwnerCanVouchForThem(t *testing.T) {
	play(t, 200, 1, func(t *testing.T, w *world) {
		w.read(0)
		for _, name := range w.ownersOf(0) {
			w.faults[name] = hangs
		}
		assert.Equal(t, 3, w.replicasIn(w.read(maxAge), 0))

		for _, name := range w.ownersOf(0) {
			w.stop(name)
		}
		w.replicas[repositoryName(0)] = 1
		w.assign()
		assert.Equal(t, 1, w.replicasIn(w.read(time.Second), 0), "the new owners are found")
	})
}

func TestManySilentPeersMakeTheInventoryPartialAndHoldUpOnlyTheFirst(t *testing.T) {
	play(t, 1000, 50, func(t *testing.T, w *world) {
		for _, name := range w.names[:200] {
			w.faults[name] = hangs
		}
		inventory, _, err := w.follower.Read(t.Context(), nil)
		require.NoError(t, err)
		assert.True(t, inventory.Partial)
		assert.Len(t, inventory.Images, 50)

		time.Sleep(maxAge)
		began := time.Now()
		inventory, unfinished, err := w.follower.Read(t.Context(), nil)
		require.NoError(t, err)
		assert.Len(t, inventory.Images, 50)
		assert.True(t, unfinished)
		assert.LessOrEqual(t, time.Since(began), startLimit+3*time.Second)
	})
}

func TestOldPeersMatterOnceTheyCanOwnAWholeShard(t *testing.T) {
	for _, c := range []struct {
		size, old int
		want      error
	}{{3, 2, nil}, {3, 3, ErrOldPeers}, {50, 4, nil}, {50, 5, ErrOldPeers}, {0, 0, peers.ErrNoPeerReady}} {
		play(t, c.size, 20, func(t *testing.T, w *world) {
			for _, name := range w.names[:c.old] {
				w.faults[name] = isOld
			}
			_, _, err := w.follower.Read(t.Context(), nil)
			require.ErrorIs(t, err, c.want, "%d of %d", c.old, c.size)
			if c.old > 0 {
				delete(w.faults, "n0")
				w.tracker.Update(nil, podOn("n0"))
				assert.Len(t, w.read(time.Second).Images, 20, "after one more upgrade")
			}
		})
	}
}
