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

// countCapabilities adds a member to liveWith, or with -1 takes it out. The caller holds mu.
func (l *List) countCapabilities(m Member, change int) {
	if !m.State.Live() {
		return
	}
	l.liveWith[m.Meta.Capabilities] += change
	if l.liveWith[m.Meta.Capabilities] == 0 {
		delete(l.liveWith, m.Meta.Capabilities)
	}
}

// negotiate runs after a change of the live members or of their capabilities. It starts
// the delay for the capabilities that have just become common. The caller holds mu.
func (l *List) negotiate() {
	common := l.own
	for capabilities := range l.liveWith {
		common &= capabilities
	}
	for bit := range (common &^ l.common).each() {
		l.notBefore[bit] = time.Now().Add(sharingDelay)
	}
	l.common = common
	l.share()
}

// share publishes the shared capabilities if they have changed, and runs again when a delay ends. The caller holds mu.
func (l *List) share() {
	if !l.complete || l.closed {
		return
	}
	var shared Capabilities
	var changesIn time.Duration // 0 if no delay is running
	for bit := range l.common.each() {
		left := time.Until(l.notBefore[bit])
		if left <= 0 {
			shared |= bit
		} else if changesIn == 0 || left < changesIn {
			changesIn = left
		}
	}
	if shared != l.shared {
		l.shared = shared
		l.epoch++
		l.placementEpoch++
		l.publishSoon()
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
	awaitsOthers := len(l.members) == 1 && len(l.addresses.known) > 0 && time.Since(l.started) < sharingDelay
	if !l.complete && !awaitsOthers {
		l.complete = true
		l.share()
		if l.publisher.timer != nil {
			l.publish() // whoever waited for the introduction expects to see the members
		}
	}
}

// LocalState encodes, for another peer's MergeState, the delays that would
// apply if every live member had every capability from now on.
func (l *List) LocalState() []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	remaining := delays{}
	for bit := range l.own.each() {
		if !l.common.Has(bit) {
			remaining[bit] = sharingDelay
		} else if left := time.Until(l.notBefore[bit]); left > 0 {
			remaining[bit] = left
		}
	}
	return exchangedState{Delays: remaining}.encode()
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
		// Their delays account for members that were gone before this peer joined.
		for bit := range l.own.each() {
			if end := time.Now().Add(min(theirs.Delays[bit], sharingDelay)); end.After(l.notBefore[bit]) {
				l.notBefore[bit] = end
			}
		}
		l.share()
	}
	return nil
}

// Close stops the list's timers.
func (l *List) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.publisher.stopTimer()
	if l.delayTimer != nil {
		l.delayTimer.Stop()
	}
}
