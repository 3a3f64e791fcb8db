package gossip

import (
	"context"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/membership"
)

const (
	// In a small mesh every peer tries the missing ones, at each joinInterval. Once the member list has
	// not changed for stableAfter, and always in a larger mesh, they are tried at each stableJoinInterval.
	joinInterval       = 500 * time.Millisecond
	stableAfter        = time.Minute
	stableJoinInterval = 5 * time.Second
	// retriers is how many peers of a larger mesh try one address. Each success moves the whole member list both ways.
	retriers = 3
	// In a larger mesh, an address that has been silent for longGone is tried in one round of longGoneRounds.
	longGone       = 10 * time.Minute
	longGoneRounds = 6
	// joinsAtOnce bounds each round's seeds, and separately its former addresses.
	joinsAtOnce = 4
	// joinStagger is how long an attempt runs alone. If it succeeds, the others of its round are usually needless.
	joinStagger  = 100 * time.Millisecond
	seedsTimeout = 5 * time.Second
	// seedsPerMember spaces the lookups of seeds, since a name may stand for every member.
	seedsPerMember = 10 * time.Millisecond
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
	var changedAt, triedAt, seededAt time.Time
	loop.Every(ctx, joinInterval, func() <-chan struct{} {
		n.cfg.Members.ForgetDead(time.Now())
		n.repairList()
		if epoch := n.cfg.Members.Epoch(); epoch != lastEpoch {
			lastEpoch = epoch
			changedAt = time.Now()
		}
		size := n.cfg.Members.Size()
		eager := size <= smallMesh && time.Since(changedAt) < stableAfter
		if !eager && time.Since(triedAt) < stableJoinInterval {
			return nil
		}
		triedAt = time.Now()
		var seeds []netip.AddrPort
		if time.Since(seededAt) >= time.Duration(size)*seedsPerMember {
			seededAt = time.Now()
			seeds = n.missingSeeds(ctx)
		}
		n.joinAll(ctx, slices.Concat(seeds, n.missingMembers(seeds)))
		n.markIntroduced()
		return nil
	})
}

// joinAll tries the addresses in turn, but does not let a silent one hold up the next.
func (n *Node) joinAll(ctx context.Context, addresses []netip.AddrPort) {
	var joins sync.WaitGroup
	defer joins.Wait()
	var joined atomic.Bool
	for _, address := range addresses {
		large := n.cfg.Members.Size() > smallMesh
		if large && (joined.Load() || !n.mayExchange()) {
			return
		}
		if n.cfg.Members.IsCurrent(address) {
			continue
		}
		finished := loop.NewSignal()
		joins.Go(func() {
			defer finished.Notify()
			if n.join(address) {
				joined.Store(true)
				n.exchanges.Allow()
			}
		})
		if !finished.Wait(ctx, joinStagger) {
			return
		}
	}
}

// join exchanges member lists with the peer at an address, and reports whether that worked.
func (n *Node) join(address netip.AddrPort) bool {
	_, err := n.memberlist.Join([]string{address.String()})
	switch {
	case err == nil:
		n.dropJoinBacklog()
		n.markIntroduced()
	case undecryptable(err.Error()):
		if n.refusedBy(address) {
			n.ReportOtherSecret(address.String())
		}
	case strings.Contains(err.Error(), errOtherCluster.Error()): // memberlist keeps only the text
		if n.refusedBy(address) {
			n.reportOtherCluster(address)
		}
	default:
		n.cfg.Log.Debug("cannot join", "address", address, "error", err)
	}
	return err == nil
}

// refusedBy records that a peer of another mesh is at an address, and returns whether the operator needs to know.
// It is normal for the address of a former member to pass to another cluster.
func (n *Node) refusedBy(address netip.AddrPort) (worthReporting bool) {
	wasMember := n.cfg.Members.SetRefused(address)
	return !wasMember || n.cfg.Members.Size() == 1
}

// missingSeeds picks a few seeds at which no member is known.
func (n *Node) missingSeeds(ctx context.Context) []netip.AddrPort {
	if n.cfg.Seeds == nil {
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, seedsTimeout)
	defer cancel()
	size := n.cfg.Members.Size()
	var missing []netip.AddrPort
	for _, name := range n.cfg.Seeds(limited) {
		for _, address := range n.lookUp(ctx, name) {
			if !n.cfg.Members.IsCurrent(address) && drawsRetry(size) {
				missing = append(missing, address)
			}
		}
	}
	slices.SortFunc(missing, netip.AddrPort.Compare)
	missing = slices.Compact(missing)
	shuffle(missing)
	return missing[:min(len(missing), joinsAtOnce)]
}

// missingMembers picks a few former addresses, other than seeds.
func (n *Node) missingMembers(seeds []netip.AddrPort) []netip.AddrPort {
	size := n.cfg.Members.Size()
	candidates := n.cfg.Members.FormerAddresses()
	shuffle(candidates)
	var picked []netip.AddrPort
	for _, former := range candidates {
		if len(picked) < joinsAtOnce && !slices.Contains(seeds, former.Address) && n.retries(former, size) {
			picked = append(picked, former.Address)
		}
	}
	return picked
}

// retries reports whether this peer tries a former address in this round.
func (n *Node) retries(former membership.Former, size int) bool {
	switch {
	case size <= smallMesh:
		return true
	case time.Since(former.Since) > longGone && rand.N(longGoneRounds) > 0:
		return false
	case former.Listed:
		// It is the same peers in each round, so the retries end once those have been refused.
		return n.cfg.Members.RanksAmong(retriers, former.Address.String())
	default:
		return drawsRetry(size)
	}
}

// drawsRetry shares by chance the retries of an address that any number of peers may know, from this one alone to all.
func drawsRetry(size int) bool { return size <= smallMesh || rand.N(size) < retriers }

func shuffle[T any](list []T) {
	rand.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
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
