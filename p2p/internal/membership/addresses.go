package membership

import (
	"net/netip"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const maxKnownAddresses = 64

// Former is an address at which a member has gossiped, and none does now.
type Former struct {
	Address netip.AddrPort
	// Since is when the member went, or when this peer started if that was later.
	Since time.Time
	// Listed says that the member is still in the list, so the other members are likely to know the address too.
	Listed bool

	final   bool // the member left or was retired
	refused bool // what listens there now belongs to another mesh
}

// addressBook has the gossip addresses of a List, under the List's lock.
type addressBook struct {
	current map[netip.AddrPort]int // how many members gossip there
	former  map[netip.AddrPort]Former
	known   []netip.AddrPort // for after a restart, with the newest last
}

func newAddressBook(known []string) addressBook {
	b := addressBook{current: map[netip.AddrPort]int{}, former: map[netip.AddrPort]Former{}}
	for _, text := range known {
		if address, err := netip.ParseAddrPort(text); err == nil {
			b.remember(address)
		}
	}
	for _, address := range b.known {
		b.former[address] = Former{Address: address, Since: time.Now()}
	}
	return b
}

func (b *addressBook) remember(address netip.AddrPort) {
	if !slices.Contains(b.known, address) {
		b.known = append(b.known, address)
		b.known = b.known[max(0, len(b.known)-maxKnownAddresses):]
	}
}

// replace follows a change of one member.
func (b *addressBook) replace(old, m Member) {
	if old.State.gossiping() {
		b.current[old.Address]--
		if b.current[old.Address] == 0 {
			delete(b.current, old.Address)
		}
	}
	if old.State != "" && old.Address != m.Address && b.current[old.Address] == 0 {
		b.former[old.Address] = Former{Address: old.Address, Since: time.Now(), final: true} // it has moved
	}
	if m.State.gossiping() {
		b.current[m.Address]++
		delete(b.former, m.Address)
	} else if b.current[m.Address] == 0 {
		b.former[m.Address] = Former{Address: m.Address, Since: m.Since, Listed: true, final: m.State == Left || m.retired}
	}
}

// forget drops the addresses that were given up before a time. It keeps the known ones, so that a partition of any length heals.
func (b *addressBook) forget(before time.Time) {
	for address, former := range b.former {
		if !former.Since.Before(before) {
			continue
		}
		if slices.Contains(b.known, address) {
			former.Listed = false
			b.former[address] = former
		} else {
			delete(b.former, address)
		}
	}
}

// KnownAddresses returns where to look for the mesh after a restart.
func (l *List) KnownAddresses() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var known []string
	for _, address := range l.addresses.known {
		known = append(known, address.String())
	}
	return known
}

// IsCurrent reports whether a member gossips at an address.
func (l *List) IsCurrent(address netip.AddrPort) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.addresses.current[address] > 0
}

// FormerAddresses returns those to which a member may return.
func (l *List) FormerAddresses() []Former {
	l.mu.Lock()
	defer l.mu.Unlock()
	var addresses []Former
	for _, former := range l.addresses.former {
		if !former.final && !former.refused {
			addresses = append(addresses, former)
		}
	}
	return addresses
}

// SetRefused records that a peer of another mesh listens at an address, and reports whether that is a former address.
func (l *List) SetRefused(address netip.AddrPort) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	former, found := l.addresses.former[address]
	if found {
		former.refused = true
		l.addresses.former[address] = former
	}
	return found
}

// ClearRefusals undoes SetRefused for all addresses.
func (l *List) ClearRefusals() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for address, former := range l.addresses.former {
		former.refused = false
		l.addresses.former[address] = former
	}
}

// RanksAmong reports whether this peer is one of the first n responsive members in rendezvous order for a key.
// Most peers find n better ones among the first few that they look at.
func (l *List) RanksAmong(n int, key string) bool {
	k := rank.KeyOf(key)
	own := k.Score(l.self)
	l.mu.Lock()
	defer l.mu.Unlock()
	for name := range l.members {
		if k.Score(name) > own && l.members[name].State.Responsive() {
			n--
		}
		if n == 0 {
			return false
		}
	}
	return true
}

// AnyOther returns the address of some responsive member other than this peer, if there is one.
func (l *List) AnyOther() (netip.AddrPort, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, m := range l.members {
		if name != l.self && m.State.Responsive() {
			return m.Address, true
		}
	}
	return netip.AddrPort{}, false
}
