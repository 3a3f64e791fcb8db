package mesh

import (
	"iter"
	"time"

	"github.com/fxamacker/cbor/v2"
)

// sharingDelay is how long a capability stays unshared after the last peer without it has gone.
// It outlasts a restart, so that a rolling upgrade does not turn a rule on and off again.
const sharingDelay = 2 * time.Minute

// Capabilities is a set of features, one to a bit. The caller defines the bits, and must
// never give one a second meaning. A peer that gossips none, as the first release does, has none.
//
// For a feature between two peers, look at the other's Member.Capabilities. For a rule
// that all peers must follow alike, look at View.Shared.
type Capabilities uint64

// Has reports whether c includes all of wanted.
func (c Capabilities) Has(wanted Capabilities) bool { return c&wanted == wanted }

func (c Capabilities) each() iter.Seq[Capabilities] {
	return func(yield func(Capabilities) bool) {
		for bit := Capabilities(1); bit != 0; bit <<= 1 {
			if c.Has(bit) && !yield(bit) {
				return
			}
		}
	}
}

// delays says, for single capabilities, how long each must still stay unshared.
// It holds durations because the peers' clocks differ.
type delays map[Capabilities]time.Duration

// exchangedState goes with memberlist's exchange of whole rosters. The first release ignores it.
type exchangedState struct {
	Delays delays `cbor:"1,keyasint,omitempty"`
}

func (s exchangedState) encode() []byte {
	data, _ := cbor.Marshal(s) // plain fields always encode
	return data
}

// negotiation decides which of this peer's capabilities the mesh shares. It reads no clock.
type negotiation struct {
	own Capabilities
	// common is what every live member has now.
	common Capabilities
	// notBefore holds, for single capabilities, when the delay ends.
	notBefore map[Capabilities]time.Time
}

func newNegotiation(own Capabilities) negotiation {
	return negotiation{own: own, common: own, notBefore: map[Capabilities]time.Time{}}
}

// observe takes what every live member has from now on, and starts the delay for what has just become common.
func (n *negotiation) observe(now time.Time, common Capabilities) {
	common &= n.own
	for bit := range (common &^ n.common).each() {
		n.notBefore[bit] = now.Add(sharingDelay)
	}
	n.common = common
}

// remaining returns the delays that would apply if every live member had every capability from now on.
func (n *negotiation) remaining(now time.Time) delays {
	remaining := delays{}
	for bit := range n.own.each() {
		if !n.common.Has(bit) {
			remaining[bit] = sharingDelay
		} else if n.notBefore[bit].After(now) {
			remaining[bit] = n.notBefore[bit].Sub(now)
		}
	}
	return remaining
}

// inherit takes on another peer's delays, which stand for members that this peer was not there to see.
func (n *negotiation) inherit(now time.Time, theirs delays) {
	for bit := range n.own.each() {
		if end := now.Add(min(theirs[bit], sharingDelay)); end.After(n.notBefore[bit]) {
			n.notBefore[bit] = end
		}
	}
}

// shared returns what is shared now, and how soon that changes by itself, or 0 if it does not.
func (n *negotiation) shared(now time.Time) (shared Capabilities, changesIn time.Duration) {
	for bit := range n.common.each() {
		if !n.notBefore[bit].After(now) {
			shared |= bit
		} else if left := n.notBefore[bit].Sub(now); changesIn == 0 || left < changesIn {
			changesIn = left
		}
	}
	return shared, changesIn
}

// negotiate follows a change of the live members or of their capabilities. The caller holds mu.
func (r *roster) negotiate() {
	common := r.negotiation.own
	for _, m := range r.members {
		if m.Live() {
			common &= m.Capabilities
		}
	}
	r.negotiation.observe(time.Now(), common)
	r.share()
}

// share publishes the shared capabilities if they have changed, and runs again when a delay ends. The caller holds mu.
func (r *roster) share() {
	if !r.complete || r.closed {
		return
	}
	shared, changesIn := r.negotiation.shared(time.Now())
	if shared != r.shared {
		r.shared = shared
		r.epoch++
		r.changed()
	}
	if r.delayTimer != nil {
		r.delayTimer.Stop()
	}
	if changesIn > 0 {
		r.delayTimer = time.AfterFunc(changesIn, func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.share()
		})
	}
}

// introduced notes that this peer has met the mesh or has tried to. One that was in a mesh before it started
// and has met nobody does not yet take itself for a mesh of one: the others may be there without its capabilities.
func (r *roster) introduced() {
	r.mu.Lock()
	defer r.mu.Unlock()
	awaitsOthers := len(r.members) == 1 && len(r.known) > 0 && time.Since(r.started) < sharingDelay
	if !r.complete && !awaitsOthers {
		r.complete = true
		r.share()
	}
}

func (r *roster) delays() delays {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.negotiation.remaining(time.Now())
}

// inherit takes on the delays of a peer that this one is meeting. Those of routine exchanges are left
// alone: they differ from ours only by the time that gossip took, and would withdraw what was just shared.
func (r *roster) inherit(theirs delays, joining bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if joining || !r.complete {
		r.negotiation.inherit(time.Now(), theirs)
		r.share()
	}
}

// close stops the roster's timer.
func (r *roster) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	if r.delayTimer != nil {
		r.delayTimer.Stop()
	}
}
