package availability_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/availability"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// gossiped is every offer that was advertised.
type gossiped []mesh.Offer

func (g *gossiped) SetOffer(offer mesh.Offer) { *g = append(*g, offer) }

func (*gossiped) View() *mesh.View { return &mesh.View{} }

// crowded is gossiped, in a mesh of 1,000.
type crowded struct{ gossiped }

func (*crowded) View() *mesh.View { return &mesh.View{Live: make([]string, 1000)} }

func TestALargeMeshHearsOfRoomLaterAndOnlyOfChangesThatLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var offers crowded
		advertiser := availability.New(&offers)
		hold := func(room int64, span time.Duration) (advertised int64) {
			for range span / (10 * time.Second) {
				advertiser.SetRoom(3200, room)
				time.Sleep(10 * time.Second)
			}
			return offers.gossiped[len(offers.gossiped)-1].Room
		}
		assert.EqualValues(t, 2000, hold(2000, time.Minute))
		assert.EqualValues(t, 2000, hold(1500, time.Hour), "a rollout to nodes with room to spare")
		assert.EqualValues(t, 1500, hold(1500, 4*time.Hour))
		for range 10 {
			assert.EqualValues(t, 1500, hold(0, time.Minute), "eviction is about to make room")
			hold(1500, time.Minute)
		}
		assert.Zero(t, hold(0, 6*time.Minute))
		assert.EqualValues(t, 1, hold(1, 6*time.Minute))
		assert.Len(t, offers.gossiped, 4)
	})
}

func TestAPeerDrainsWhileEitherTheOperatorOrItsMachineAsksForIt(t *testing.T) {
	var offers gossiped
	advertiser := availability.New(&offers)
	advertiser.SetMachine(false, "is cordoned")
	assert.Equal(t, "is cordoned", advertiser.SetDraining(false))
	assert.True(t, advertiser.Draining())

	advertiser.SetDraining(true)
	advertiser.SetMachine(false, "")
	assert.True(t, advertiser.Draining())
	assert.Empty(t, advertiser.SetDraining(false))
	assert.Equal(t, gossiped{{Draining: true}, {}}, offers)
}

func TestSmallChangesOfRoomAreGossipedOnlyWhenTheyAddUpOrCrossZero(t *testing.T) {
	var offers gossiped
	advertiser := availability.New(&offers)
	for _, room := range []int64{1000, 950, 900, 899, 50, 1, 0, 1} {
		advertiser.SetRoom(3200, room)
	}
	var rooms []int64
	for _, offer := range offers {
		rooms = append(rooms, offer.Room)
	}
	assert.Equal(t, []int64{1000, 899, 50, 0, 1}, rooms)
}

func TestEachSettingLeavesTheOthersAsTheyAre(t *testing.T) {
	var offers gossiped
	advertiser := availability.New(&offers)
	advertiser.SetRoom(3200, 1000)
	advertiser.SetMachine(true, "")
	advertiser.SetDraining(true)
	advertiser.SetRoom(6400, 1000)
	assert.Equal(t, mesh.Offer{Capacity: 6400, Room: 1000, Durable: true, Draining: true}, offers[len(offers)-1])
}
