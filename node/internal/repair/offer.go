package repair

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/inventory"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/node/rules/placement"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	offersPerCall = 64
	// retryBusy is when an offer is made again that found a call to its peer under way.
	retryBusy = 250 * time.Millisecond
	balancing = math.MaxInt32
)

// offer asks a peer to take a copy. It is safe to repeat, and is repeated until the peer's claim appears.
type offer struct {
	Image record.Entry `cbor:"Image"`
	// Copies is how many there are, so that the scarcest go first.
	Copies   int  `cbor:"Copies"`
	Displace bool `cbor:"Displace"`
}

type verdict uint8

const (
	accepted verdict = iota
	busy             // ask again later
	lacksRoom
	unable
)

func newOffer(standing inventory.Standing, o placement.Offer) offer {
	made := offer{Image: record.Entry{Repo: standing.ID.Repo, Image: standing.Image}, Copies: standing.Plan.Copies, Displace: o.Displace}
	if standing.Plan.Balancing {
		made.Copies = balancing
	}
	return made
}

// send makes offers in the background, one call to a peer at a time. Those that find it taken are made at their next review.
func (e *Engine) send(ctx context.Context, peer string, offers []offer, workers *sync.WaitGroup) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.offering[peer] {
		for _, o := range offers {
			if s := e.states[inventory.IDOf(o.Image)]; s != nil && time.Until(s.next) > retryBusy {
				e.schedule(s, time.Now().Add(retryBusy))
			}
		}
		return
	}
	e.offering[peer] = true
	workers.Go(func() {
		slices.SortFunc(offers, func(a, b offer) int { return cmp.Compare(a.Copies, b.Copies) })
		for batch := range slices.Chunk(offers, offersPerCall) {
			verdicts, err := mesh.Call(ctx, e.Inventory.Mesh, peer, e.offer, batch)
			if err != nil {
				verdicts = slices.Repeat([]verdict{busy}, len(batch))
			}
			for i, v := range verdicts[:min(len(verdicts), len(batch))] {
				e.noteVerdict(peer, batch[i], v, err != nil)
			}
			if slices.Contains(verdicts, busy) {
				break
			}
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.offering, peer)
	})
}

func (e *Engine) noteVerdict(peer string, o offer, v verdict, silent bool) {
	id := inventory.IDOf(o.Image)
	// A peer that gossips but cannot be called would otherwise be chosen for ever.
	unreachable := silent && time.Since(e.Inventory.Mesh.View().Member(peer).Since) > placement.RefusalLife(0)
	if v != lacksRoom && v != unable && !unreachable {
		return
	}
	e.mu.Lock()
	if s := e.states[id]; s != nil {
		if s.refusals == nil {
			s.refusals = map[string]refusal{}
		}
		var needyFor time.Duration
		if !s.busySince.IsZero() {
			needyFor = time.Since(s.busySince)
		}
		s.refusals[peer] = refusal{until: time.Now().Add(placement.RefusalLife(needyFor)), outright: v != lacksRoom || o.Displace}
	}
	e.mu.Unlock()
	e.Review(id)
}

func (e *Engine) answerOffers(_ context.Context, _ mesh.Member, offers []offer) ([]verdict, error) {
	verdicts := make([]verdict, len(offers))
	for i, o := range offers {
		verdicts[i] = unable
		if o.Image.Validate() == nil && o.Image.Image != nil {
			verdicts[i] = e.consider(o)
		}
	}
	return verdicts, nil
}

func (e *Engine) consider(o offer) verdict {
	inv, id := e.Inventory, inventory.IDOf(o.Image)
	switch {
	case e.jobs.failure(id) != nil:
		return unable
	case e.jobs.has(id):
		return accepted
	case e.jobs.crowded(o.Copies == balancing):
		return busy
	}
	inv.Ledger.Receive(o.Image)
	image := inv.Ledger.Image(id.Repo, id.Digest)
	if image == nil {
		return busy
	}
	standing := inv.Assess(id.Repo, image)
	if standing.Holds || standing.Unwanted {
		inv.Ledger.Resend(record.ImageKey(id.Repo, id.Digest)) // the sender is behind
		return accepted
	}
	var missing int64
	for _, item := range standing.Contents.Items() {
		if !inv.Store.Has(item.Digest, item.Size) {
			missing += store.Footprint(item.Size)
		}
	}
	if queued := e.jobs.bytes(); !e.Space.Accepts(standing, missing+queued, o.Displace) {
		if queued > 0 && e.Space.Accepts(standing, missing, o.Displace) {
			return busy
		}
		return lacksRoom
	}
	e.jobs.add(id, request{offered: true, copies: o.Copies, displace: o.Displace, bytes: missing})
	return accepted
}
