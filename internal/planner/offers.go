package planner

import (
	"math"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
)

const (
	// An image is offered to at most batchSize peers in each batchInterval, since each offer may need a new connection.
	batchSize     = 32
	batchInterval = 500 * time.Millisecond
	// repeatAfter is how long such an image's offer to a peer is not repeated, while the peer may be fetching it.
	repeatAfter = 30 * time.Second

	// Balancing is the Priority of an offer that only improves the balance.
	Balancing = math.MaxInt32
)

// offerLog paces the offers of an image that lacks more than batchSize replicas.
type offerLog struct {
	sent      map[string]time.Time // by peer
	nextBatch time.Time
}

// Send returns those of a plan's offers that its sender should make now. Call it between Plan and Schedule.
func (t *Tracker) Send(now time.Time, plan placement.Plan) []placement.Offer {
	log := &t.offers
	if len(plan.Offers) <= batchSize {
		*log = offerLog{}
		return plan.Offers
	}
	if now.Before(log.nextBatch) {
		return nil
	}
	sent := make(map[string]time.Time, len(log.sent)+batchSize)
	var due []placement.Offer
	for _, offer := range plan.Offers {
		at, found := log.sent[offer.To]
		if found {
			sent[offer.To] = at
		}
		if !found || now.Sub(at) >= repeatAfter {
			due = append(due, offer)
		}
	}
	slices.SortStableFunc(due, func(a, b placement.Offer) int { return sent[a.To].Compare(sent[b.To]) })
	if len(due) >= batchSize {
		due = due[:batchSize]
		log.nextBatch = now.Add(batchInterval)
	}
	for _, offer := range due {
		sent[offer.To] = now
	}
	log.sent = sent
	return due
}

// Priority orders the offers that a peer has accepted, the lowest first. It is the number of replicas that will remain without
// this one and the plan's later ones. So every image that is on its last replica gets a second before any gets a third.
func Priority(image Image, plan placement.Plan, offer placement.Offer) int {
	if plan.Balancing {
		return Balancing
	}
	return image.Remaining() + slices.Index(plan.Offers, offer)
}

// Urgent reports whether an offer of that priority gives an image its first or second replica.
func Urgent(priority int) bool { return priority <= 1 }

// Outdated reports whether an offer of that priority was made to repair the image, which has since got its replicas elsewhere.
func Outdated(image Image, priority int) bool { return priority < image.Wanted && image.Replicated() }

// Reply is a peer's answer to an offer. The values are part of the peer protocol.
type Reply uint8

// The replies.
const (
	Accepted Reply = iota
	Busy           // offer it again later
	NoRoom
	CannotFetch
)

// Answer decides on an offer by space. missing is what the peer lacks of the image, and
// queued what the offers that it has already accepted will take, some of which may fail.
func Answer(missing, queued int64, canStore func(bytes int64) bool) Reply {
	switch {
	case canStore(missing + queued):
		return Accepted
	case queued > 0 && canStore(missing):
		return Busy
	default:
		return NoRoom
	}
}

// Replied takes note of the reply to an offer, and reports whether the image needs a new plan.
func (t *Tracker) Replied(now time.Time, offer placement.Offer, reply Reply) (refused bool) {
	if reply != NoRoom && reply != CannotFetch {
		return false
	}
	t.refuse(now, offer.To, reply == CannotFetch || offer.Displace)
	return true
}
