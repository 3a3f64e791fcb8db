package availability_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/kuik-mesh/kuik-mesh/node/internal/availability"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// gossiped is every offer that was advertised.
type gossiped []mesh.Offer

func (g *gossiped) SetOffer(offer mesh.Offer) { *g = append(*g, offer) }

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
