package replication

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/internal/replica"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	offersPerCall = 64
	// busyRetry is when an offer is made again that found another call to its peer under way.
	busyRetry = 250 * time.Millisecond
	// rebalancing stands in for the number of replicas in an offer that only improves the balance, so that it comes last.
	rebalancing = math.MaxInt32
)

var offerCall = mesh.Method[[]offer, []offerReply]{Name: "copy.offer", Patience: 5 * time.Second}

// offer asks a peer to take a replica. It is safe to repeat, and is repeated until the peer reports that replica.
type offer struct {
	Image record.Entry `cbor:"Image"`
	// Replicas is how many exist, so that the scarcest images are fetched first.
	Replicas int  `cbor:"Copies"`
	Displace bool `cbor:"Displace"`
}

// offerReply values are part of the peer protocol.
type offerReply uint8

const (
	accepted offerReply = iota
	busy                // offer it again later
	noRoom
	cannotFetch
)

func newOffer(state replica.State, planned placement.Offer) offer {
	made := offer{Image: record.Entry{Repo: state.ID.Repo, Image: state.Image}, Replicas: state.Plan.Copies, Displace: planned.Displace}
	if state.Plan.Balancing {
		made.Replicas = rebalancing
	}
	return made
}

// sendOffers calls the peer in the background, with one call to each peer at a time.
func (r *Replicator) sendOffers(ctx context.Context, peer string, offers []offer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.offering[peer] {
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
		if err != nil {
			// A peer that gossips but cannot be called would otherwise be chosen for ever.
			if time.Since(r.cfg.Mesh.View().Member(peer).Since) > placement.RefusalLife(0) {
				for _, o := range batch {
					r.noteRefusal(peer, o, true)
				}
			}
			return
		}
		for i, reply := range replies[:min(len(replies), len(batch))] {
			if reply == noRoom || reply == cannotFetch {
				r.noteRefusal(peer, batch[i], reply == cannotFetch || batch[i].Displace)
			}
		}
		if slices.Contains(replies, busy) {
			return
		}
	}
}

func (r *Replicator) noteRefusal(peer string, o offer, evenIfDisplacing bool) {
	id := o.Image.ImageID()
	defer r.cfg.Changes.Add(id)
	r.mu.Lock()
	defer r.mu.Unlock()
	tracked := r.images[id]
	if tracked == nil {
		return
	}
	if tracked.refusals == nil {
		tracked.refusals = map[string]refusal{}
	}
	var pendingFor time.Duration
	if !tracked.pendingSince.IsZero() {
		pendingFor = time.Since(tracked.pendingSince)
	}
	tracked.refusals[peer] = refusal{until: time.Now().Add(placement.RefusalLife(pendingFor)), evenIfDisplacing: evenIfDisplacing}
}

func (r *Replicator) handleOffers(_ context.Context, _ mesh.Member, offers []offer) ([]offerReply, error) {
	replies := make([]offerReply, len(offers))
	for i, o := range offers {
		replies[i] = r.handleOffer(o)
	}
	return replies, nil
}

func (r *Replicator) handleOffer(o offer) offerReply {
	if o.Image.Validate() != nil || o.Image.Image == nil {
		return cannotFetch
	}
	id := o.Image.ImageID()
	switch {
	case r.Failing(id):
		return cannotFetch
	case r.jobs.has(id):
		return accepted
	case r.jobs.isCrowded(o.Replicas == rebalancing):
		return busy
	}
	r.cfg.Records.Receive(o.Image)
	image := r.cfg.Records.Image(id)
	if image == nil {
		return busy
	}
	state := r.cfg.Assessor.Assess(id.Repo, image)
	if state.OwnCounts || state.Unwanted {
		r.cfg.Records.Resend(id.Key()) // the sender's record is out of date
		return accepted
	}
	var missing int64
	for _, item := range state.Contents.Items() {
		if !r.cfg.Blobs.Has(item.Digest, item.Size) {
			missing += store.Footprint(item.Size)
		}
	}
	queued := r.jobs.reservedBytes()
	switch {
	case r.cfg.Quota.CanStore(state, missing+queued, o.Displace):
		r.jobs.add(id, task{offered: true, replicas: o.Replicas, displace: o.Displace, bytes: missing})
		return accepted
	case queued > 0 && r.cfg.Quota.CanStore(state, missing, o.Displace):
		return busy
	default:
		return noRoom
	}
}
