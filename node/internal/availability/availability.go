// Package availability tells other peers whether this one takes replicas: how much room
// it has, whether its machine is durable, and whether it is draining.
package availability

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// roomSteps is the resolution of the advertised room, as a fraction of the capacity. Smaller changes are not worth gossiping.
	roomSteps = 32
	// Every peer hears every change, and a rollout changes the room of all. So in a mesh of more than smallMesh, a peer waits
	// coarsePerMember for each member, on average, before it gossips that its room has halved, doubled or run out, and finePerMember
	// for a smaller change. A rollout then makes 5 or 0.1 changes a second in the whole mesh. A peer can refuse what does not fit.
	smallMesh       = 64
	coarsePerMember = 200 * time.Millisecond
	finePerMember   = 10 * time.Second
)

// Gossip spreads a peer's offer.
type Gossip interface {
	SetOffer(mesh.Offer)
	View() *mesh.View
}

// Advertiser is safe for concurrent use.
type Advertiser struct {
	gossip Gossip

	mu    sync.Mutex
	offer mesh.Offer
	// roomChangedAt is when the room first differed by a step from the offer. It is zero while it does not.
	roomChangedAt time.Time
	// jitter spreads the peers' waits from half of the mean to one and a half times it.
	jitter float64
	// The peer drains while an operator has asked for it, and while its machine has a reason to leave.
	drainRequested bool
	leavingReason  string
}

// New returns an Advertiser.
func New(gossip Gossip) *Advertiser { return &Advertiser{gossip: gossip, jitter: 0.5 + rand.Float64()} }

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
// Call it at intervals, because a large mesh is told of a change later.
func (a *Advertiser) SetRoom(capacity, room int64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	offer := a.offer
	if offer.Capacity != capacity || a.roomIsDue(room) {
		offer.Capacity = capacity
		offer.Room = room
		a.roomChangedAt = time.Time{}
		a.advertise(offer)
	}
}

// roomIsDue reports whether it is time to advertise a room. It notes when the advertised one became wrong.
func (a *Advertiser) roomIsDue(room int64) bool {
	less := min(room, a.offer.Room)
	more := max(room, a.offer.Room)
	if more-less <= a.offer.Capacity/roomSteps && (less == 0) == (more == 0) {
		a.roomChangedAt = time.Time{}
		return false
	}
	members := len(a.gossip.View().Live)
	if members <= smallMesh {
		return true
	}
	if a.roomChangedAt.IsZero() {
		a.roomChangedAt = time.Now()
	}
	perMember := finePerMember
	if less <= more/2 {
		perMember = coarsePerMember
	}
	return time.Since(a.roomChangedAt).Seconds() >= a.jitter*float64(members)*perMember.Seconds()
}

func (a *Advertiser) advertise(offer mesh.Offer) {
	offer.Draining = a.drainRequested || a.leavingReason != ""
	if offer != a.offer {
		a.offer = offer
		a.gossip.SetOffer(offer)
	}
}
