// Package availability tells other peers whether this one takes replicas: how much room
// it has, whether its machine is durable, and whether it is draining.
package availability

import (
	"sync"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// roomSteps is the resolution of the advertised room, as a fraction of the capacity. Smaller changes are not worth gossiping.
const roomSteps = 32

// Gossip spreads a peer's offer.
type Gossip interface {
	SetOffer(mesh.Offer)
}

// Advertiser is safe for concurrent use.
type Advertiser struct {
	gossip Gossip

	mu    sync.Mutex
	offer mesh.Offer
	// The peer drains while an operator has asked for it, and while its machine has a reason to leave.
	drainRequested bool
	leavingReason  string
}

// New returns an Advertiser.
func New(gossip Gossip) *Advertiser { return &Advertiser{gossip: gossip} }

// Draining reports whether this peer's replicas are being moved to others.
func (a *Advertiser) Draining() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.offer.Draining
}

// SetDraining starts or stops draining at an operator's request. If the machine is
// about to leave, the peer drains regardless, and SetDraining returns the reason.
func (a *Advertiser) SetDraining(draining bool) (leavingReason string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.drainRequested = draining
	a.advertise(a.offer)
	return a.leavingReason
}

// SetMachine says whether the machine is durable, and why it is about to leave, if it is.
func (a *Advertiser) SetMachine(durable bool, leavingReason string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.leavingReason = leavingReason
	offer := a.offer
	offer.Durable = durable
	a.advertise(offer)
}

// SetRoom says how many bytes the peer may store, and how many more it can take from others.
func (a *Advertiser) SetRoom(capacity, room int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	offer := a.offer
	change := max(room-offer.Room, offer.Room-room)
	if offer.Capacity != capacity || change > capacity/roomSteps || (room == 0) != (offer.Room == 0) {
		offer.Capacity = capacity
		offer.Room = room
		a.advertise(offer)
	}
}

func (a *Advertiser) advertise(offer mesh.Offer) {
	offer.Draining = a.drainRequested || a.leavingReason != ""
	if offer != a.offer {
		a.offer = offer
		a.gossip.SetOffer(offer)
	}
}
