package membership

import (
	"iter"
	"time"

	"github.com/fxamacker/cbor/v2"
)

// sharingDelay is how long a capability stays unshared after the last peer without it has gone.
// It outlasts a restart, so that a rolling upgrade does not turn a rule on and off again.
const sharingDelay = 2 * time.Minute

// Capabilities is a set of features, one to a bit. mesh.Capabilities says how to use them.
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

// exchangedState goes with memberlist's exchange of full member lists. The first release ignores it.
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

// observe records which capabilities every live member now has, and starts the delay for those that have just become common.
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

// inherit adopts another peer's delays, which account for members that were gone before this peer joined.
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

// negotiate runs after a change of the live members or of their capabilities. The caller holds mu.
func (l *List) negotiate() {
	common := l.negotiation.own
	for _, m := range l.members {
		if m.State.Live() {
			common &= m.Meta.Capabilities
		}
	}
	l.negotiation.observe(time.Now(), common)
	l.share()
}

// share publishes the shared capabilities if they have changed, and runs again when a delay ends. The caller holds mu.
func (l *List) share() {
	if !l.complete || l.closed {
		return
	}
	shared, changesIn := l.negotiation.shared(time.Now())
	if shared != l.shared {
		l.shared = shared
		l.epoch++
		l.changed()
	}
	if l.delayTimer != nil {
		l.delayTimer.Stop()
	}
	if changesIn > 0 {
		l.delayTimer = time.AfterFunc(changesIn, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.share()
		})
	}
}

// Introduced records that this peer has joined the mesh or has tried to. A peer that knows addresses from before its
// restart and has reached nobody does not count as a mesh of one yet, because the others may be running without its capabilities.
func (l *List) Introduced() {
	l.mu.Lock()
	defer l.mu.Unlock()
	awaitsOthers := len(l.members) == 1 && len(l.known) > 0 && time.Since(l.started) < sharingDelay
	if !l.complete && !awaitsOthers {
		l.complete = true
		l.share()
	}
}

// LocalState encodes the remaining delays, for another peer's MergeState.
func (l *List) LocalState() []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	return exchangedState{Delays: l.negotiation.remaining(time.Now())}.encode()
}

// MergeState adopts the delays of a peer that this one is joining. It ignores those of routine exchanges:
// they differ from ours only by the time that gossip took, and would withdraw a capability that has just been shared.
func (l *List) MergeState(data []byte, joining bool) error {
	var theirs exchangedState
	if err := cbor.Unmarshal(data, &theirs); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if joining || !l.complete {
		l.negotiation.inherit(time.Now(), theirs.Delays)
		l.share()
	}
	return nil
}

// Close stops the list's timer.
func (l *List) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	if l.delayTimer != nil {
		l.delayTimer.Stop()
	}
}
