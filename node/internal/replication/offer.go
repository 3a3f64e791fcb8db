package replication

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/planner"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	offersPerCall = 64
	// maxOfferCalls bounds the calls under way, each of which may need a new connection.
	maxOfferCalls = 64
	// busyRetry is when an offer is made again that found another call to its peer under way, or too many to others.
	busyRetry = 250 * time.Millisecond
	// An offer names at most maxOfferedStatuses holders, or offering an image to every peer would move the square of their number.
	maxOfferedStatuses = 32
)

var offerCall = mesh.Method[[]offer, []planner.Reply]{Name: "copy.offer", Patience: 5 * time.Second}

// offer asks a peer to take a replica. It is safe to repeat, and is repeated until the peer reports that replica.
type offer struct {
	Image record.Entry `cbor:"Image"`
	// Replicas is a planner.Priority, so that the scarcest images are fetched first.
	Replicas int  `cbor:"Copies"`
	Displace bool `cbor:"Displace"`
}

// newOffers returns the planned offers by peer.
func newOffers(state replica.State, planned []placement.Offer) map[string]offer {
	offers := make(map[string]offer, len(planned))
	for _, p := range planned {
		entry := record.Entry{Repo: state.ID.Repo, Image: offeredRecord(state, p.To)}
		offers[p.To] = offer{Image: entry, Replicas: planner.Priority(state.Situation, state.Plan, p), Displace: p.Displace}
	}
	return offers
}

// offeredRecord keeps the statuses of the first senders, so that the peer does not take itself for one, and the peer's own.
func offeredRecord(state replica.State, peer string) *record.Image {
	if len(state.Plan.Senders) <= maxOfferedStatuses {
		return state.Image
	}
	names := append(slices.Clone(state.Plan.Senders[:maxOfferedStatuses]), peer)
	slices.Sort(names)
	shortened := *state.Image
	shortened.Replicas = nil
	for _, name := range names {
		if state.Image.Lists(name) {
			shortened.Replicas = append(shortened.Replicas, state.Image.Replica(name))
		}
	}
	return &shortened
}

// sendOffers calls the peer in the background, with one call to each peer at a time.
func (r *Replicator) sendOffers(ctx context.Context, peer string, offers []offer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.offering[peer] || len(r.offering) >= maxOfferCalls {
		for _, o := range offers {
			if tracked := r.images[o.Image.ImageID()]; tracked != nil && time.Until(tracked.due) > busyRetry {
				r.schedule(tracked, time.Now().Add(busyRetry))
			}
		}
		return
	}
	r.offering[peer] = true
	r.workers.Go(func() {
		r.callWithOffers(ctx, peer, offers)
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.offering, peer)
	})
}

func (r *Replicator) callWithOffers(ctx context.Context, peer string, offers []offer) {
	slices.SortFunc(offers, func(a, b offer) int { return cmp.Compare(a.Replicas, b.Replicas) })
	for batch := range slices.Chunk(offers, offersPerCall) {
		replies, err := mesh.Call(ctx, r.cfg.Mesh, peer, offerCall, batch)
		if errors.Is(err, mesh.ErrBusy) {
			return // the next review offers them again
		}
		if err != nil {
			// A peer that gossips but cannot be called would otherwise be chosen for ever.
			if time.Since(r.cfg.Mesh.View().Member(peer).Since) > placement.RefusalLife(0) {
				for _, o := range batch {
					r.noteReply(peer, o, planner.CannotFetch)
				}
			}
			return
		}
		for i, reply := range replies[:min(len(replies), len(batch))] {
			r.noteReply(peer, batch[i], reply)
		}
		if slices.Contains(replies, planner.Busy) {
			return
		}
	}
}

func (r *Replicator) noteReply(peer string, o offer, reply planner.Reply) {
	id := o.Image.ImageID()
	r.mu.Lock()
	defer r.mu.Unlock()
	tracked := r.images[id]
	if tracked == nil {
		return
	}
	refused := tracked.planner.Replied(time.Now(), placement.Offer{To: peer, Displace: o.Displace}, reply)
	if refused {
		r.cfg.Changes.Add(id)
	}
}

func (r *Replicator) handleOffers(_ context.Context, _ mesh.Member, offers []offer) ([]planner.Reply, error) {
	replies := make([]planner.Reply, len(offers))
	for i, o := range offers {
		replies[i] = r.handleOffer(o)
	}
	return replies, nil
}

func (r *Replicator) handleOffer(o offer) planner.Reply {
	if o.Image.Validate() != nil || o.Image.Image == nil {
		return planner.CannotFetch
	}
	id := o.Image.ImageID()
	switch {
	case r.Failing(id):
		return planner.CannotFetch
	case r.jobs.reprioritize(id, o.Replicas):
		return planner.Accepted
	case r.jobs.isCrowded(o.Replicas == planner.Balancing):
		return planner.Busy
	}
	r.cfg.Records.Receive(o.Image)
	image := r.cfg.Records.Image(id)
	if image == nil {
		return planner.Busy
	}
	state := r.cfg.Assessor.Assess(id.Repo, image)
	if state.OwnCounts || state.Unwanted {
		r.cfg.Records.Resend(id.Key()) // the sender's record is out of date
		return planner.Accepted
	}
	var missing int64
	for _, item := range state.Contents.Items() {
		if !r.cfg.Blobs.Has(item.Digest, item.Size) {
			missing += store.Footprint(item.Size)
		}
	}
	canStore := func(bytes int64) bool { return r.cfg.Quota.CanStore(state, bytes, o.Displace) }
	reply := planner.Answer(missing, r.jobs.reservedBytes(), canStore)
	if reply == planner.Accepted {
		r.jobs.add(id, task{offered: true, replicas: o.Replicas, displace: o.Displace, bytes: missing})
	}
	return reply
}
