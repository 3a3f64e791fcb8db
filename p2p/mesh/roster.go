package mesh

import (
	"cmp"
	"crypto/ed25519"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/libp2p/go-libp2p/core/crypto"
	"github.com/libp2p/go-libp2p/core/peer"
)

const maxKnownAddresses = 64

// State is what this peer believes of another.
type State string

// The states of a member.
const (
	Alive    State = "alive"
	Suspect  State = "suspect" // gossip has it alive, but it has not answered our last call
	Draining State = "draining"
	Dead     State = "dead"
	Left     State = "left"
	// Incompatible is a peer that is running, but shares no version of the peer protocol with this one, or whose
	// gossip is unreadable. It is not Live, is never dialled, and stays in the roster for as long as it runs.
	Incompatible State = "incompatible"
)

// Member is one peer as the roster knows it.
type Member struct {
	Name, Zone, Platform string
	Offer
	Key                  ed25519.PublicKey
	Address, BlobAddress netip.AddrPort
	State                State
	Since                time.Time
	// Boot differs for each start of its process.
	Boot int64
	// Versions are those of the peer protocol that it speaks.
	Versions     Versions
	Capabilities Capabilities

	id          peer.ID
	callAddress netip.AddrPort
	leaving     bool
}

// Live reports whether the member is thought to be running, and speaks a protocol that this peer does.
func (m Member) Live() bool { return m.Responsive() || m.State == Suspect }

// Responsive reports whether the member can be expected to answer promptly.
func (m Member) Responsive() bool { return m.State == Alive || m.State == Draining }

// gossiping reports whether memberlist has the member alive.
func (m Member) gossiping() bool { return m.Live() || m.State == Incompatible }

// View is an unchanging copy of the roster. It includes this peer.
type View struct {
	// Members is sorted by name, and includes the recently dead.
	Members []Member
	// Live names the members for which Member.Live is true.
	Live []string
	// Shared are the capabilities that every live member has, and that no member has been seen
	// live without in the last two minutes. Callers may rely on this:
	//
	//   - Every member in Live of the same View has them. A peer without one withdraws it in the View that first shows that peer.
	//   - It is empty until this peer has been introduced. A peer with Config.Known addresses
	//     that meets nobody keeps it empty for two minutes, and then counts as a mesh of one.
	//   - A peer that joins takes on what is left of the others' two minutes. In a mesh that never had a peer without them, there is no delay.
	//
	// They may not rely on other peers having the same value at the same moment. Peers differ for as long as gossip
	// takes, and for as long as a partition lasts. So a peer that has a capability must understand its messages whether
	// or not it is shared, a rule must be safe while only some follow it, and it must be possible to turn it off again.
	Shared Capabilities
	// Epoch changes when a peer comes, goes, restarts or starts to drain, and with Shared, but not with suspicion or room.
	Epoch uint64
	// Outdated is closed when there is a newer view.
	Outdated <-chan struct{}

	byID map[peer.ID]int
}

// Member looks a peer up. An unknown one is the zero Member, which is not live.
func (v *View) Member(name string) Member {
	i, found := slices.BinarySearchFunc(v.Members, name, func(m Member, name string) int { return cmp.Compare(m.Name, name) })
	if !found {
		return Member{}
	}
	return v.Members[i]
}

func (v *View) memberByID(id peer.ID) Member {
	if i, found := v.byID[id]; found {
		return v.Members[i]
	}
	return Member{}
}

// roster adds to memberlist what it does not keep: suspicion, leaving, and the memory of the dead.
type roster struct {
	self         string
	rememberDead time.Duration
	started      time.Time

	mu       sync.Mutex
	members  map[string]Member
	known    []string // gossip addresses, most recently seen last
	epoch    uint64
	current  *View
	outdated chan struct{}

	negotiation negotiation
	shared      Capabilities
	complete    bool // the members are taken to be the whole mesh; until then nothing is shared
	delayTimer  *time.Timer
	closed      bool
}

func newRoster(cfg Config) *roster {
	r := &roster{
		self: cfg.Name, rememberDead: cfg.RememberDead, started: time.Now(),
		members: map[string]Member{}, outdated: make(chan struct{}), negotiation: newNegotiation(cfg.Capabilities),
	}
	for _, address := range cfg.Known {
		r.remember(address)
	}
	return r
}

func (r *roster) view() *View {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current == nil {
		v := &View{Shared: r.shared, Epoch: r.epoch, Outdated: r.outdated, byID: map[peer.ID]int{}}
		v.Members = slices.SortedFunc(maps.Values(r.members), func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
		for i, m := range v.Members {
			if m.Live() {
				v.Live, v.byID[m.id] = append(v.Live, m.Name), i
			}
		}
		r.current = v
	}
	return r.current
}

func (r *roster) changed() {
	if r.current != nil {
		close(r.outdated)
		r.current, r.outdated = nil, make(chan struct{})
	}
}

func (r *roster) put(m Member, state State) {
	old := r.members[m.Name]
	if m.State, m.Since = state, old.Since; state != old.State {
		m.Since = time.Now()
	}
	if m.Live() != old.Live() || m.Boot != old.Boot || m.Draining != old.Draining || m.Durable != old.Durable || m.Capacity != old.Capacity || m.Zone != old.Zone {
		r.epoch++
	}
	r.members[m.Name] = m
	if m.Live() != old.Live() || m.Capabilities != old.Capabilities {
		r.negotiate()
	}
	r.changed()
}

func (m Member) runningState() State {
	switch {
	case m.leaving:
		return Left
	case m.Draining:
		return Draining
	default:
		return Alive
	}
}

func (r *roster) describe(name string, address netip.AddrPort, about meta) Member {
	return Member{
		Name: name, Zone: about.Zone, Platform: about.Platform, Key: about.Key, Boot: about.Boot,
		Versions: about.versions(), Capabilities: about.Capabilities,
		Offer:   Offer{Capacity: about.Capacity, Room: about.Room, Draining: about.Draining, Durable: about.Durable},
		Address: address, BlobAddress: netip.AddrPortFrom(address.Addr(), about.BlobPort),
		callAddress: netip.AddrPortFrom(address.Addr(), about.CallPort), leaving: about.Leaving && name != r.self,
	}
}

func (r *roster) alive(name string, address netip.AddrPort, about meta) {
	m := r.describe(name, address, about)
	// The key's length was checked when it was decoded, so neither call fails.
	public, _ := crypto.UnmarshalEd25519PublicKey(about.Key)
	m.id, _ = peer.IDFromPublicKey(public)
	r.mu.Lock()
	defer r.mu.Unlock()
	state := m.runningState()
	if old := r.members[name]; old.State == Suspect && old.Boot == m.Boot && !m.leaving {
		state = Suspect // gossip getting through does not mean that calls do
	}
	r.put(m, state)
	if name != r.self {
		r.remember(address.String())
	}
}

// incompatible notes a running peer that this one cannot work with, and reports whether that is news.
func (r *roster) incompatible(name string, address netip.AddrPort, about meta) bool {
	m := r.describe(name, address, about)
	r.mu.Lock()
	defer r.mu.Unlock()
	if m.leaving {
		r.put(m, Left)
		return false
	}
	isNews := r.members[name].State != Incompatible
	r.put(m, Incompatible)
	return isNews
}

func (r *roster) gone(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m := r.members[name]; m.gossiping() && name != r.self {
		r.put(m, Dead)
	}
}

func (r *roster) suspect(name string, suspected bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch m := r.members[name]; {
	case suspected && m.Responsive() && name != r.self:
		r.put(m, Suspect)
	case !suspected && m.State == Suspect:
		r.put(m, m.runningState())
	}
}

func (r *roster) forgetDead(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for name, m := range r.members {
		if !m.gossiping() && now.Sub(m.Since) > r.rememberDead {
			delete(r.members, name)
			r.epoch++
			r.changed()
		}
	}
}

func (r *roster) remember(address string) {
	if !slices.Contains(r.known, address) {
		r.known = append(r.known, address)
		r.known = r.known[max(0, len(r.known)-maxKnownAddresses):]
	}
}

func (r *roster) knownAddresses() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.known)
}
