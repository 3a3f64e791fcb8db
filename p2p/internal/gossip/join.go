package gossip

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
)

const (
	// Missing peers are tried at each joinInterval. Once the member list has
	// not changed for stableAfter, they are tried only at each stableJoinInterval.
	joinInterval       = 500 * time.Millisecond
	stableAfter        = time.Minute
	stableJoinInterval = 5 * time.Second
	// joinsAtOnce bounds each round's seeds, and separately its former addresses.
	joinsAtOnce  = 4
	seedsTimeout = 5 * time.Second
)

// Introduced is closed once this peer has joined another, or has finished its first round of attempts.
func (n *Node) Introduced() <-chan struct{} { return n.introduced }

func (n *Node) markIntroduced() {
	n.cfg.Members.Introduced() // first, so that whoever waits for Introduced sees the shared capabilities
	n.closeIntroduced()
}

// joinLoop runs for as long as the peer does, because memberlist does not heal a partition by itself.
func (n *Node) joinLoop(ctx context.Context) {
	var lastEpoch uint64
	var changedAt, triedAt time.Time
	loop.Every(ctx, joinInterval, func() <-chan struct{} {
		n.cfg.Members.ForgetDead(time.Now())
		if epoch := n.cfg.Members.Epoch(); epoch != lastEpoch {
			lastEpoch = epoch
			changedAt = time.Now()
		}
		if time.Since(changedAt) < stableAfter || time.Since(triedAt) >= stableJoinInterval {
			triedAt = time.Now()
			var joins sync.WaitGroup
			for _, address := range n.missingAddresses(ctx) {
				joins.Go(func() { n.join(address.String()) })
			}
			joins.Wait()
			n.markIntroduced()
		}
		return nil
	})
}

func (n *Node) join(address string) {
	_, err := n.memberlist.Join([]string{address})
	switch {
	case err == nil:
		n.markIntroduced()
	case undecryptable(err.Error()):
		n.ReportOtherSecret(address)
	default:
		n.cfg.Log.Debug("cannot join", "address", address, "error", err)
	}
}

// missingAddresses picks a few addresses where a peer should be and none is known.
// Seeds have a share of their own, so that a long list of former addresses cannot crowd them out.
func (n *Node) missingAddresses(ctx context.Context) []netip.AddrPort {
	skip, former := n.cfg.Members.Addresses()
	var seeds []string
	if n.cfg.Seeds != nil {
		limited, cancel := context.WithTimeout(ctx, seedsTimeout)
		defer cancel()
		seeds = n.cfg.Seeds(limited)
	}
	var picked []netip.AddrPort
	for _, group := range [][]string{seeds, former} {
		var missing []netip.AddrPort
		for _, name := range group {
			for _, address := range n.lookUp(ctx, name) {
				if !skip[address] {
					skip[address] = true
					missing = append(missing, address)
				}
			}
		}
		rand.Shuffle(len(missing), func(i, j int) { missing[i], missing[j] = missing[j], missing[i] })
		picked = append(picked, missing[:min(len(missing), joinsAtOnce)]...)
	}
	return picked
}

// lookUp resolves HOST or HOST:PORT to the addresses of this peer's own family. The default port is this peer's.
func (n *Node) lookUp(ctx context.Context, name string) []netip.AddrPort {
	if address, err := netip.ParseAddrPort(name); err == nil {
		return []netip.AddrPort{address}
	}
	host, portText, err := net.SplitHostPort(name)
	if err != nil {
		host = name
		portText = strconv.Itoa(int(n.Address().Port()))
	}
	port, _ := strconv.ParseUint(portText, 10, 16)
	ips, err := resolve(ctx, n.cfg.Network, host)
	if err != nil {
		n.cfg.Log.Debug("cannot look up a peer", "name", name, "error", err)
	}
	var found []netip.AddrPort
	for _, ip := range ips {
		if ip.Is4() == n.Address().Addr().Is4() {
			found = append(found, netip.AddrPortFrom(ip, uint16(port)))
		}
	}
	return found
}
