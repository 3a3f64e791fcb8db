// Package membership is one peer's list of the members of its mesh. It adds to what gossip reports: suspicion
// after a failed call, the difference between leaving and dying, the recently dead, and the capabilities that all members share.
//
// It does no I/O. Package gossip keeps it up to date.
package membership

import (
	"net/netip"
	"sync"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

// State is what this peer believes of a member. mesh.State describes the values.
type State string

// The states of a member.
const (
	Alive        State = "alive"
	Suspect      State = "suspect"
	Draining     State = "draining"
	Dead         State = "dead"
	Left         State = "left"
	Incompatible State = "incompatible"
)

// Live reports whether the member is thought to be running, and speaks a protocol that this peer does.
func (s State) Live() bool { return s.Responsive() || s == Suspect }

// Responsive reports whether the member can be expected to respond promptly.
func (s State) Responsive() bool { return s == Alive || s == Draining }

// gossiping reports whether memberlist considers the member alive.
func (s State) gossiping() bool { return s.Live() || s == Incompatible }

// Member is one entry of the list.
type Member struct {
	Name string
	ID   peer.ID
	// Address is where the member gossips.
	Address netip.AddrPort
	Meta    Meta
	State   State
	// Since is when State last changed.
	Since time.Time

	checksum uint64 // of what it has gossiped
	retired  bool
}

// Config describes the peer that owns a List.
type Config struct {
	Name         string
	Capabilities Capabilities
	// Known are gossip addresses from before a restart.
	Known []string
	// RememberDead is how long a member stays listed after it has died or left.
	RememberDead time.Duration
}

// List is safe for concurrent use.
type List struct {
	self         string
	rememberDead time.Duration
	started      time.Time

	mu        sync.Mutex
	members   map[string]Member
	gone      map[string]time.Time // since when, for the members that do not gossip
	addresses addressBook
	checksum  uint64 // of the members that gossip

	epoch, placementEpoch uint64
	publisher             publisher

	liveWith   map[Capabilities]int       // how many live members have each set of capabilities
	own        Capabilities               // this peer's
	common     Capabilities               // those of own that every live member has now
	shared     Capabilities               // those of common whose delay has ended
	notBefore  map[Capabilities]time.Time // for single capabilities, when the delay ends
	complete   bool                       // the members are assumed to be the entire mesh; until then nothing is shared
	delayTimer *time.Timer
	closed     bool
}

// New returns an empty list. Its owner adds itself with SetAlive.
func New(cfg Config) *List {
	return &List{
		self: cfg.Name, rememberDead: cfg.RememberDead, started: time.Now(),
		members: map[string]Member{}, gone: map[string]time.Time{}, addresses: newAddressBook(cfg.Known), liveWith: map[Capabilities]int{},
		publisher: publisher{names: map[string]struct{}{}, outdated: make(chan struct{})},
		own:       cfg.Capabilities, common: cfg.Capabilities, notBefore: map[Capabilities]time.Time{},
	}
}

// Member looks a member up. An unknown one is the zero Member.
func (l *List) Member(name string) Member {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.members[name]
}

// Size is how many members gossip, including this peer.
func (l *List) Size() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.members) - len(l.gone)
}

// Epoch returns the epoch that TakeChanges would return now.
func (l *List) Epoch() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.epoch
}

// put stores a member with a new state. The caller holds mu.
func (l *List) put(m Member, state State) {
	old := l.members[m.Name]
	m.State = state
	m.Since = old.Since
	if state != old.State {
		m.Since = time.Now()
	}
	l.members[m.Name] = m
	l.addresses.replace(old, m)
	if old.State.gossiping() {
		l.checksum ^= old.checksum
	}
	if state.gossiping() {
		l.checksum ^= m.checksum
		delete(l.gone, m.Name)
	} else {
		l.gone[m.Name] = m.Since
	}
	livenessChanged := state.Live() != old.State.Live()
	if livenessChanged || affectsPlacement(old.Meta, m.Meta) {
		l.placementEpoch++
		l.epoch++
	} else if m.Meta.Boot != old.Meta.Boot {
		l.epoch++
	}
	if livenessChanged || m.Meta.Capabilities != old.Meta.Capabilities {
		l.countCapabilities(old, -1)
		l.countCapabilities(m, 1)
		l.negotiate()
	}
	l.publisher.names[m.Name] = struct{}{}
	// A caller that has changed this peer, or has just had no response from another, acts on its next view.
	if m.Name == l.self || state == Suspect && old.State != Suspect {
		l.publish()
	} else {
		l.publishSoon()
	}
}

// affectsPlacement reports whether a change of a member's Meta can change where replicas belong.
func affectsPlacement(a, b Meta) bool {
	return a.Draining != b.Draining || a.Durable != b.Durable || a.Capacity != b.Capacity || a.Zone != b.Zone || a.Platform != b.Platform
}

// declaredState is the state that a running member gives itself.
func declaredState(meta Meta) State {
	switch {
	case meta.Leaving:
		return Left
	case meta.Draining:
		return Draining
	default:
		return Alive
	}
}

// SetAlive records what a compatible member has gossiped.
func (l *List) SetAlive(name string, address netip.AddrPort, meta Meta) {
	if name == l.self {
		meta.Leaving = false // a peer is live in its own list until it has stopped
	}
	m := Member{Name: name, ID: identity.PeerID(meta.Key), Address: address, Meta: meta, checksum: checksumOf(name, meta)}
	l.mu.Lock()
	defer l.mu.Unlock()
	state := declaredState(meta)
	if old := l.members[name]; old.State == Suspect && old.Meta.Boot == meta.Boot && !meta.Leaving {
		state = Suspect // gossip can get through while calls do not
	}
	l.put(m, state)
	if name != l.self {
		l.addresses.remember(address)
	}
}

// SetIncompatible records a running peer that this one cannot work with, and reports whether that is new.
func (l *List) SetIncompatible(name string, address netip.AddrPort, meta Meta) bool {
	m := Member{Name: name, Address: address, Meta: meta, checksum: checksumOf(name, meta)}
	l.mu.Lock()
	defer l.mu.Unlock()
	if meta.Leaving {
		l.put(m, Left)
		return false
	}
	isNew := l.members[name].State != Incompatible
	l.put(m, Incompatible)
	return isNew
}

// SetGone records that gossip has lost a member. It is Dead, unless it had said that it was leaving.
func (l *List) SetGone(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if m := l.members[name]; m.State.gossiping() && name != l.self {
		l.put(m, Dead)
	}
}

// SetSuspect records that a call to a member got no response or, with false, that one did.
func (l *List) SetSuspect(name string, suspect bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch m := l.members[name]; {
	case suspect && m.State.Responsive() && name != l.self:
		l.put(m, Suspect)
	case !suspect && m.State == Suspect:
		l.put(m, declaredState(m.Meta))
	}
}

// Retire marks one run of a member as draining and not worth joining again, and reports whether that is new. It may be called
// before gossip has reported the member's death. If the member gossips again, what it says of itself replaces the mark.
func (l *List) Retire(name string, boot int64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	m, known := l.members[name]
	if !known || m.Meta.Boot != boot || m.retired || name == l.self {
		return false
	}
	m.Meta.Draining = true
	m.retired = true
	l.put(m, m.State)
	return true
}

// ForgetDead removes the members that died or left more than Config.RememberDead before now.
func (l *List) ForgetDead(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, since := range l.gone {
		if now.Sub(since) > l.rememberDead {
			delete(l.members, name)
			delete(l.gone, name)
			l.epoch++
			l.publisher.names[name] = struct{}{}
			l.publishSoon()
		}
	}
	l.addresses.forget(now.Add(-l.rememberDead))
}
