package kube

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"

	"github.com/kuik-mesh/kuik-mesh/node/api"
)

// world is an API server with many peers' pods, and the peer n0. It needs no
// socket, so that hours can pass in no time.
type world struct {
	mu   sync.Mutex
	pods int
	down bool
	// expiring makes each continue token expire, other than one that replaces an expired one.
	expiring bool
	requests int
	listed   int
	zone     string
	members  []api.Peer
	nodes
}

func (w *world) RoundTrip(r *http.Request) (*http.Response, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.requests++
	reply := httptest.NewRecorder()
	switch {
	case w.down:
		reply.WriteHeader(http.StatusServiceUnavailable)
	case strings.HasPrefix(r.URL.Path, "/api/v1/nodes"):
		return w.serveNode(r), nil
	case w.expiring && r.URL.Query().Has("continue") && !strings.HasPrefix(r.URL.Query().Get("continue"), "0"):
		reply.WriteHeader(http.StatusGone)
		fmt.Fprintf(reply, `{"reason": "Expired", "metadata": {"continue": "0%s"}}`, r.URL.Query().Get("continue"))
	case r.URL.Path == "/api/v1/namespaces/system/pods":
		from, _ := strconv.Atoi(r.URL.Query().Get("continue"))
		limit, _ := strconv.Atoi(r.URL.Query().Get("limit"))
		var items []string
		for i := from; i < min(from+limit, w.pods); i++ {
			items = append(items, fmt.Sprintf(`{"spec": {"nodeName": "n%d"}, "status": {"hostIP": "fd00::%d", "conditions": [{"type": "Ready", "status": "True"}]}}`, i, i))
		}
		next := ""
		if w.listed += len(items); from+limit < w.pods {
			next = strconv.Itoa(from + limit)
		}
		fmt.Fprintf(reply, `{"metadata": {"continue": %q}, "items": [%s]}`, next, strings.Join(items, ","))
	}
	return reply.Result(), nil
}

func (w *world) Peers() []api.Peer {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.members
}

func (w *world) SetZone(zone string) error {
	w.change(func() { w.zone = zone })
	return nil
}

func (w *world) change(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

func members(count int) (members []api.Peer) {
	for i := range count {
		members = append(members, api.Peer{Name: fmt.Sprint("n", i), State: "alive"})
	}
	return members
}

func follow(t *testing.T, w *world) *Cluster {
	w.setNode("n0", plainNode)
	cluster, err := New(&rest.Config{Host: "http://api.invalid", Transport: w}, Config{
		Node: "n0", Namespace: "system", ZoneLabel: "zone", ZoneFile: t.TempDir() + "/zone",
		MeshPort: 7440, Log: slog.New(slog.DiscardHandler),
		DurableSelector: w.durableSelector, DrainCordoned: true, DrainTaints: []string{"example.com/retiring"},
	})
	require.NoError(t, err)
	go cluster.Follow(t.Context(), w)
	synctest.Wait()
	return cluster
}

func TestALargeMeshAsksLittle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{pods: 5000, members: members(5000)}
		cluster := follow(t, w)
		assert.Contains(t, cluster.Seeds(t.Context()), "[fd00::1]:7440")
		assert.NotContains(t, cluster.Seeds(t.Context()), "[fd00::0]:7440")
		time.Sleep(time.Hour)
		w.change(func() { w.requests, w.listed = 0, 0 })
		time.Sleep(time.Hour)
		w.change(func() {
			assert.LessOrEqual(t, w.requests, 17)
			assert.LessOrEqual(t, w.listed, 13*pageSize)
			assert.Equal(t, "a", w.zone)
		})
		assert.Empty(t, cluster.Problems(w.Peers()))
		w.change(func() { w.down = true })
		assert.Equal(t, "a", cluster.Machine(t.Context()).Zone, "the zone is remembered")
	})
}

func TestALargeMeshInTroubleAsksLittleToo(t *testing.T) {
	for name, known := range map[string][]api.Peer{"a peer is missing": slices.Delete(members(5000), 1, 2), "alone": members(1)} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := &world{pods: 5000, members: known}
				cluster := follow(t, w)
				time.Sleep(time.Hour)
				w.change(func() { w.listed = 0 })
				time.Sleep(time.Hour)
				w.change(func() { assert.LessOrEqual(t, w.listed, 15*pageSize) })
				assert.Equal(t, api.CodePeersUnreachable, cluster.Problems(w.Peers())[0].Code)
			})
		})
	}
}

func TestPollsGoOnFromWhereATokenExpired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{pods: 100, members: members(99), expiring: true}
		cluster := follow(t, w)
		time.Sleep(2 * time.Hour)
		assert.Contains(t, cluster.Problems(w.Peers())[0].Message, "on n99 are ready")
	})
}

func TestReadyPeersThatNeverMeet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{pods: 1, members: members(1)}
		cluster := follow(t, w)
		time.Sleep(time.Hour)
		assert.Empty(t, cluster.Problems(w.Peers()), "one node is a healthy mesh")

		w.change(func() { w.pods = 3 })
		time.Sleep(unsettledPause)
		problems := cluster.Problems(w.Peers())
		require.Len(t, problems, 1)
		assert.Equal(t, "The peers on n1, n2 are ready, but this one cannot meet them on TCP and UDP 7440, TCP 7441 and TCP 7442.",
			problems[0].Message)
		assert.Empty(t, cluster.Problems(members(3)))

		w.change(func() { w.members = members(2) })
		time.Sleep(unsettledPause + joinGrace)
		assert.Contains(t, cluster.Problems(members(2))[0].Message, "on n2 are ready")
	})
}

func TestADeadNodeIsNotAFirewall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{pods: 2, members: append(members(1), api.Peer{Name: "n1", State: "dead"})}
		cluster := follow(t, w)
		time.Sleep(time.Minute)
		assert.Empty(t, cluster.Problems(w.Peers()))
		time.Sleep(lostGrace)
		assert.Len(t, cluster.Problems(w.Peers()), 1, "Kubernetes still calls it ready")
	})
}

func TestWithoutTheAPIServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{down: true, members: members(1)}
		cluster := follow(t, w)
		assert.Empty(t, cluster.Seeds(t.Context()))
		assert.Equal(t, api.CodePeersUnknown, cluster.Problems(members(1))[0].Code)
		assert.Empty(t, cluster.Problems(members(2)), "a peer with company does not need it")
	})
}
