package pins_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/node/api"
	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/nodetest"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const owner = "namespace/shop"

func image(n int) string { return fmt.Sprintf("%s:v%d", nodetest.Repo, n) }

func add(n int) api.PinChange { return api.PinChange{Owner: owner, Add: []api.Pin{{Image: image(n)}}} }

func statusOf(err error) int {
	if refusal, ok := errors.AsType[*api.Error](err); ok {
		return refusal.Status
	}
	return 0
}

// assertConcurrentChangesAreKept makes four changes through each of the peers at once, and checks the result on every peer.
func assertConcurrentChangesAreKept(t *testing.T, c *nodetest.Cluster, through []*nodetest.Peer, owner string) {
	t.Helper()
	var want []api.Pin
	var changing sync.WaitGroup
	for n := range 4 * len(through) {
		request := api.PinChange{Owner: owner, Add: []api.Pin{{Image: image(n)}}}
		want = append(want, request.Add...)
		changing.Go(func() {
			_, err := through[n%len(through)].Pins.Change(t.Context(), request)
			assert.NoError(t, err)
		})
	}
	changing.Wait()
	for _, p := range c.Peers {
		listed, err := p.Pins.List(t.Context())
		require.NoError(t, err)
		at := slices.IndexFunc(listed.Sets, func(set api.PinSet) bool { return set.Owner == owner })
		require.GreaterOrEqual(t, at, 0)
		assert.ElementsMatch(t, want, listed.Sets[at].Pins, "on %s", p.Name)
	}
}

func TestChangesToOneOwnerAtTheSameTimeThroughDifferentPeersAreAllKept(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		assertConcurrentChangesAreKept(t, c, c.AddPeers(3), owner)
	})
}

func TestAPeerWithoutThePinWriterCapabilityIsNeverAskedToWrite(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		current := c.AddPeers(2)
		older := c.Add(func(o *nodetest.Options) { o.Capabilities = capability.All &^ capability.PinWriter })
		// A peer of a release without the capability does not have the call.
		call := mesh.Method[struct{}, struct{}]{Name: "pins.change"}
		mesh.Handle(older.Mesh, call, func(context.Context, mesh.Member, struct{}) (struct{}, error) {
			return struct{}{}, errors.ErrUnsupported
		})
		ranksOlderFirst := owner
		for n := 0; rank.Order(ranksOlderFirst, []string{"n0", "n1", older.Name})[0] != older.Name; n++ {
			ranksOlderFirst = owner + strconv.Itoa(n)
		}
		assertConcurrentChangesAreKept(t, c, current, ranksOlderFirst)
	})
}

func TestAMinorityRefusesChangesAndTheMajorityTakesThemWithoutItsWriter(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		peers := c.AddPeers(3)
		name := rank.Order(owner, peers[0].Records.PinOwners())[0]
		at := slices.IndexFunc(peers, func(p *nodetest.Peer) bool { return p.Name == name })
		c.Network.Isolate(peers[at].Host)

		_, err := peers[at].Pins.Change(t.Context(), add(1))
		assert.Equal(t, http.StatusServiceUnavailable, statusOf(err))
		time.Sleep(15 * time.Second)
		set, err := peers[(at+1)%3].Pins.Change(t.Context(), add(2))
		require.NoError(t, err)
		assert.Equal(t, add(2).Add, set.Pins)
	})
}

func TestTheVersionRisesOnlyWhenThePinsChange(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		replace := func(images ...string) uint64 {
			request := api.PinSet{Owner: owner}
			for _, name := range images {
				request.Pins = append(request.Pins, api.Pin{Image: name})
			}
			set, err := p.Pins.Replace(t.Context(), request)
			require.NoError(t, err)
			return set.Version
		}
		first := replace(image(1), image(2))
		assert.Equal(t, first, replace(image(2), image(1), image(2)))
		assert.Equal(t, first+1, replace())
		listed, err := p.Pins.List(t.Context())
		require.NoError(t, err)
		assert.Empty(t, listed.Sets, "an emptied set is not listed")
	})
}

func TestPinningAnImageAgainReplacesItsNumberOfReplicas(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		for _, replicas := range []int{5, api.AllPeers, 0} {
			want := []api.Pin{{Image: image(1), Copies: replicas}}
			set, err := p.Pins.Change(t.Context(), api.PinChange{Owner: owner, Add: want})
			require.NoError(t, err)
			assert.Equal(t, want, set.Pins)
		}
	})
}

func TestAChangeWithOneBadPartIsRefusedWhole(t *testing.T) {
	nodetest.Run(t, func(t *testing.T, c *nodetest.Cluster) {
		p := c.Add()
		good := api.Pin{Image: image(1)}
		for _, test := range []struct {
			status  int
			request api.PinChange
		}{
			{http.StatusBadRequest, api.PinChange{Add: []api.Pin{good}}},
			{http.StatusBadRequest, api.PinChange{Owner: "two\nlines", Add: []api.Pin{good}}},
			{http.StatusBadRequest, api.PinChange{Owner: owner, Add: []api.Pin{good, {Image: "no such name"}}}},
			{http.StatusBadRequest, api.PinChange{Owner: owner, Add: []api.Pin{good, {Image: image(2), Copies: -2}}}},
			{http.StatusRequestEntityTooLarge, api.PinChange{Owner: owner, Add: slices.Repeat([]api.Pin{good}, 20_001)}},
			{http.StatusNotFound, api.PinChange{Owner: owner, Add: []api.Pin{good}, Remove: []string{image(2)}}},
		} {
			_, err := p.Pins.Change(t.Context(), test.request)
			assert.Equal(t, test.status, statusOf(err), err)
		}
		assert.Empty(t, p.Records.All(record.KindPins))
	})
}
