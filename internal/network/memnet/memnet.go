// Package memnet is an in-memory network for tests, with latency, bandwidth, partitions and counters.
//
//	lan := memnet.New()
//	a := lan.AddHost("a", memnet.Link{Latency: time.Millisecond, Bandwidth: 100 << 20})
//	b := lan.AddHost("b", memnet.Link{})
//	heal := lan.Isolate(b)
//
// A Host is a network.Network. The package starts no goroutine, and waits only on channels and timers with
// no lock held, so it works under testing/synctest. Create the Network inside Bubble.
//
// It models what a program can see of TCP and UDP over IPv4, and leaves out headers, slow start, random
// loss and keep-alives. A stream across a partition stalls, and resumes as soon as the partition heals.
package memnet

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
)

// Network is a set of hosts that can all reach each other, unless a Rule says otherwise. It is safe for concurrent use.
type Network struct {
	mu    sync.RWMutex
	hosts map[netip.Addr]*Host
	names map[string][]netip.Addr
	last  netip.Addr

	// firewall is read without the lock, because every write and packet consults it.
	firewall atomic.Pointer[firewall]
}

// New returns a network without hosts.
func New() *Network {
	n := &Network{
		hosts: map[netip.Addr]*Host{},
		names: map[string][]netip.Addr{"localhost": {loopback()}},
		last:  netip.AddrFrom4([4]byte{10, 0, 0, 0}),
	}
	n.firewall.Store(&firewall{replaced: make(chan struct{})})
	return n
}

func loopback() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

// AddHost adds a host with the next address from 10.0.0.1 on, and makes name resolve to that address.
func (n *Network) AddHost(name string, link Link) *Host {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.last = n.last.Next()
	host := &Host{
		network:   n,
		addr:      n.last,
		link:      link,
		listeners: map[uint16]*listener{},
		sockets:   map[uint16]*packetConn{},
		stats:     map[uint16]*Stats{},
	}
	n.hosts[host.addr] = host
	n.names[name] = append(n.names[name], host.addr)
	return host
}

// SetName makes a name resolve to the addresses of these hosts, as a headless Service does.
func (n *Network) SetName(name string, hosts ...*Host) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.names[name] = nil
	for _, host := range hosts {
		n.names[name] = append(n.names[name], host.addr)
	}
}

func (n *Network) resolve(name string) []netip.Addr {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return slices.Clone(n.names[name])
}

// host returns nil if no host has the address.
func (n *Network) host(addr netip.Addr) *Host {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.hosts[addr]
}
