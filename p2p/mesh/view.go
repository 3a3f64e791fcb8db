package mesh

import (
	"cmp"
	"crypto/ed25519"
	"iter"
	"net/netip"
	"slices"
	"sort"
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
	datagrams   bool
}

// Live reports whether the member is thought to be running, and speaks a protocol that this peer does.
func (m Member) Live() bool { return membership.State(m.State).Live() }

// Responsive reports whether the member can be expected to respond promptly.
func (m Member) Responsive() bool { return membership.State(m.State).Responsive() }

// PlacesLike reports whether replicas belong in the same places with m as with other, which is the same peer at another time.
// A restart, suspicion and a change of room make no difference to that.
func (m Member) PlacesLike(other Member) bool {
	return m.Live() == other.Live() && m.Draining == other.Draining && m.Durable == other.Durable &&
		m.Capacity == other.Capacity && m.Zone == other.Zone && m.Platform == other.Platform
}

// equal leaves out the fields that cannot change without Boot.
func (m *Member) equal(other *Member) bool {
	return m.Boot == other.Boot && m.State == other.State && m.Since.Equal(other.Since) && m.Offer == other.Offer &&
		m.Zone == other.Zone && m.Platform == other.Platform && m.Address == other.Address && m.Capabilities == other.Capabilities
}

// View is an immutable copy of the member list. It includes this peer.
type View struct {
	// Members is sorted by name, and includes the recently dead.
	Members []Member
	// Live names the members for which Member.Live is true.
	Live []string
	// Responsive and Suspects divide Live by Member.Responsive. The three lists are sorted, and views may share them.
	Responsive, Suspects []string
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
	// PlacementEpoch is like Epoch, but does not change when a peer restarts or a dead one is forgotten.
	PlacementEpoch uint64
	// LastJoin is when a peer last appeared that was not among Members, not even as dead.
	LastJoin time.Time
	// Outdated is closed when there is a newer view.
	Outdated <-chan struct{}

	nameByID map[peer.ID]string // of the live members
}

// Member looks a peer up. An unknown one is the zero Member, which is not live.
func (v *View) Member(name string) Member {
	i, found := search(v.Members, name)
	if !found {
		return Member{}
	}
	return v.Members[i]
}

// search is slices.BinarySearchFunc, without the copy of a Member that each of its comparisons would make.
func search(members []Member, name string) (int, bool) {
	return sort.Find(len(members), func(i int) int { return cmp.Compare(name, members[i].Name) })
}

// memberByID returns the zero Member for a peer that is not live.
func (v *View) memberByID(id peer.ID) Member {
	if name, found := v.nameByID[id]; found {
		return v.Member(name)
	}
	return Member{}
}

// ChangesSince yields each member that differs from an older view, as it was and as it is, in the order of their names.
// A member that one of the views lacks is the zero Member there. older may be nil.
func (v *View) ChangesSince(older *View) iter.Seq2[Member, Member] {
	return func(yield func(before, after Member) bool) {
		if older == v {
			return
		}
		var before []Member
		if older != nil {
			before = older.Members
		}
		after := v.Members
		for more := true; more && len(before)+len(after) > 0; {
			switch {
			case len(before) > 0 && len(after) > 0 && before[0].Name == after[0].Name:
				more = before[0].equal(&after[0]) || yield(before[0], after[0])
				before = before[1:]
				after = after[1:]
			case len(after) == 0 || len(before) > 0 && before[0].Name < after[0].Name:
				more = yield(before[0], Member{})
				before = before[1:]
			default:
				more = yield(Member{}, after[0])
				after = after[1:]
			}
		}
	}
}

// View returns the member list. In a mesh of more than 64, what gossip brings takes up to 200 ms to show.
// This peer's own changes, and its suspicion of another, show at once.
func (m *Mesh) View() *View {
	if view := m.view.Load(); !view.isOutdated() {
		return view
	}
	m.updating.Lock()
	defer m.updating.Unlock()
	if view := m.view.Load(); view.isOutdated() {
		m.view.Store(view.next(m.members.TakeChanges()))
	}
	return m.view.Load()
}

func (v *View) isOutdated() bool {
	select {
	case <-v.Outdated:
		return true
	default:
		return false
	}
}

// next returns the view that follows v. It sorts only the changes, and shares with v the lists that they leave alone.
func (v *View) next(changes membership.Changes) *View {
	next := &View{
		Live: v.Live, Responsive: v.Responsive, Suspects: v.Suspects, nameByID: v.nameByID, LastJoin: v.LastJoin,
		Shared: changes.Shared, Epoch: changes.Epoch, PlacementEpoch: changes.PlacementEpoch, Outdated: changes.Outdated,
	}
	slices.SortFunc(changes.Members, func(a, b membership.Member) int { return cmp.Compare(a.Name, b.Name) })
	next.Members = make([]Member, 0, len(v.Members)+len(changes.Members))
	var liveChanged, responsiveChanged bool
	rest := v.Members
	for _, changed := range changes.Members {
		i, found := search(rest, changed.Name)
		next.Members = append(next.Members, rest[:i]...)
		rest = rest[i:]
		var before Member
		if found {
			before = rest[0]
			rest = rest[1:]
		}
		after := memberOf(changed)
		if after.State != "" {
			next.Members = append(next.Members, after)
		}
		if !found && after.Live() && after.Since.After(next.LastJoin) {
			next.LastJoin = after.Since
		}
		liveChanged = liveChanged || before.Live() != after.Live() || after.Live() && before.id != after.id
		responsiveChanged = responsiveChanged || before.Responsive() != after.Responsive()
	}
	next.Members = slices.Clip(append(next.Members, rest...))
	if liveChanged {
		next.Live = next.names(membership.State.Live)
		next.nameByID = make(map[peer.ID]string, len(next.Live))
		for i := range next.Members {
			if m := &next.Members[i]; m.Live() {
				next.nameByID[m.id] = m.Name
			}
		}
	}
	if responsiveChanged {
		next.Responsive = next.names(membership.State.Responsive)
	}
	if liveChanged || responsiveChanged {
		next.Suspects = next.names(func(state membership.State) bool { return state == membership.Suspect })
	}
	return next
}

func (v *View) names(wanted func(membership.State) bool) []string {
	count := 0
	for i := range v.Members {
		if wanted(membership.State(v.Members[i].State)) {
			count++
		}
	}
	names := make([]string, 0, count) // with no room to spare, so that a caller's append copies
	for i := range v.Members {
		if wanted(membership.State(v.Members[i].State)) {
			names = append(names, v.Members[i].Name)
		}
	}
	return names
}

func memberOf(m membership.Member) Member {
	meta := m.Meta
	return Member{
		Name: m.Name, Zone: meta.Zone, Platform: meta.Platform, Key: meta.Key, Boot: meta.Boot,
		State: State(m.State), Since: m.Since, Versions: meta.Versions(), Capabilities: meta.Capabilities,
		Offer:   Offer{Capacity: meta.Capacity, Room: meta.Room, Draining: meta.Draining, Durable: meta.Durable},
		Address: m.Address, BlobAddress: netip.AddrPortFrom(m.Address.Addr(), meta.BlobPort),
		id: m.ID, callAddress: netip.AddrPortFrom(m.Address.Addr(), meta.CallPort), datagrams: meta.Datagrams,
	}
}
