package mesh

import (
	"cmp"
	"crypto/ed25519"
	"net/netip"
	"slices"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

// State is what this peer believes of another.
type State string

// The states of a member.
const (
	Alive = State(membership.Alive)
	// Suspect is a peer that gossip considers alive, but that did not respond to our last call.
	Suspect  = State(membership.Suspect)
	Draining = State(membership.Draining)
	Dead     = State(membership.Dead)
	Left     = State(membership.Left)
	// Incompatible is a peer that is running, but shares no version of the peer protocol with this one, or whose
	// gossip is unreadable. It is not Live, is never dialled, and stays in the member list for as long as it runs.
	Incompatible = State(membership.Incompatible)
)

// Capabilities is a set of features, one to a bit, with the method Has. The caller defines the bits, and
// must never give one a second meaning. A peer that gossips none, as the first release does, has none.
//
// For a feature between two peers, look at the other's Member.Capabilities. For a rule
// that all peers must follow alike, look at View.Shared.
type Capabilities = membership.Capabilities

// Versions is a range of versions of the peer protocol, from Min to Max inclusive.
type Versions = membership.Versions

// Member is one peer as the member list knows it.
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
}

// Live reports whether the member is thought to be running, and speaks a protocol that this peer does.
func (m Member) Live() bool { return membership.State(m.State).Live() }

// Responsive reports whether the member can be expected to respond promptly.
func (m Member) Responsive() bool { return membership.State(m.State).Responsive() }

// View is an immutable copy of the member list. It includes this peer.
type View struct {
	// Members is sorted by name, and includes the recently dead.
	Members []Member
	// Live names the members for which Member.Live is true.
	Live []string
	// Shared are the capabilities that every live member has, and that no member has been seen
	// live without in the last two minutes. Callers may rely on this:
	//
	//   - Every member in Live of the same View has them. A peer without one withdraws it in the first View that shows that peer.
	//   - It is empty until this peer has been introduced. A peer with Config.Known addresses
	//     that meets nobody keeps it empty for two minutes, and then counts as a mesh of one.
	//   - A peer that joins adopts what is left of the others' two minutes.
	//     In a mesh that never had a peer without them, there is no delay.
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

// memberByID returns the zero Member for a peer that is not live.
func (v *View) memberByID(id peer.ID) Member {
	if i, found := v.byID[id]; found {
		return v.Members[i]
	}
	return Member{}
}

// View returns the member list as it is now.
func (m *Mesh) View() *View {
	m.viewMu.Lock()
	defer m.viewMu.Unlock()
	select {
	case <-m.view.Outdated:
		m.view = newView(m.members.Snapshot())
	default:
	}
	return m.view
}

func newView(snapshot membership.Snapshot) *View {
	v := &View{Shared: snapshot.Shared, Epoch: snapshot.Epoch, Outdated: snapshot.Outdated, byID: map[peer.ID]int{}}
	v.Members = make([]Member, len(snapshot.Members))
	for i, m := range snapshot.Members {
		meta := m.Meta
		v.Members[i] = Member{
			Name: m.Name, Zone: meta.Zone, Platform: meta.Platform, Key: meta.Key, Boot: meta.Boot,
			State: State(m.State), Since: m.Since, Versions: meta.Versions(), Capabilities: meta.Capabilities,
			Offer:   Offer{Capacity: meta.Capacity, Room: meta.Room, Draining: meta.Draining, Durable: meta.Durable},
			Address: m.Address, BlobAddress: netip.AddrPortFrom(m.Address.Addr(), meta.BlobPort),
			id: m.ID, callAddress: netip.AddrPortFrom(m.Address.Addr(), meta.CallPort),
		}
		if m.State.Live() {
			v.Live = append(v.Live, m.Name)
			v.byID[m.ID] = i
		}
	}
	return v
}
