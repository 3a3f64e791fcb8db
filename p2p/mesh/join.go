package mesh

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const (
	joinInterval = 500 * time.Millisecond
	// Once nothing has changed for eagerFor, missing peers are tried only at each calmInterval.
	eagerFor     = time.Minute
	calmInterval = 5 * time.Second
	joinsAtOnce  = 4
	seedsTimeout = 5 * time.Second
	troubleFor   = 15 * time.Second
	warnInterval = 30 * time.Second

	// linkedPeers is how many connections are made ahead of need, for the DHT and the first calls.
	linkedPeers   = 32
	linkInterval  = 10 * time.Second
	probeInterval = 500 * time.Millisecond
)

// joinState is the last reason why this peer and another could not meet.
type joinState struct {
	mu       sync.Mutex
	trouble  error
	at       time.Time
	warnedAt time.Time
}

// fail reports whether the trouble is worth a log line now.
func (s *joinState) fail(trouble error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trouble, s.at = trouble, time.Now()
	if time.Since(s.warnedAt) < warnInterval {
		return false
	}
	s.warnedAt = s.at
	return true
}

// Trouble returns a recent refusal between this peer and another: a different secret, or the same name.
func (m *Mesh) Trouble() error {
	m.joins.mu.Lock()
	defer m.joins.mu.Unlock()
	if time.Since(m.joins.at) > troubleFor {
		return nil
	}
	return m.joins.trouble
}

func (m *Mesh) warnOtherSecret(address string) {
	if m.joins.fail(fmt.Errorf("%s: %w", address, errOtherSecret)) {
		m.log.Warn("cannot talk to a peer with a different mesh secret; give every peer the same --secret-file", "address", address)
	}
}

// joinLoop never ends, because memberlist itself does not heal a partition.
func (m *Mesh) joinLoop() {
	var epoch uint64
	var changedAt, triedAt time.Time
	m.every(joinInterval, func() <-chan struct{} {
		m.roster.forgetDead(time.Now())
		view := m.View()
		if view.Epoch != epoch {
			epoch, changedAt = view.Epoch, time.Now()
		}
		if time.Since(changedAt) < eagerFor || time.Since(triedAt) >= calmInterval {
			triedAt = time.Now()
			var joins sync.WaitGroup
			for _, address := range m.missingAddresses(view) {
				joins.Go(func() { m.join(address.String()) })
			}
			joins.Wait()
			m.markIntroduced()
		}
		return nil
	})
}

func (m *Mesh) join(address string) {
	switch _, err := m.gossip.Join([]string{address}); {
	case err == nil:
		m.markIntroduced()
	case undecryptable(err.Error()):
		m.warnOtherSecret(address)
	default:
		m.log.Debug("cannot join", "address", address, "error", err)
	}
}

// missingAddresses picks a few places where a peer should be and none is known.
// Seeds come first, so that a long list of old addresses cannot crowd them out.
func (m *Mesh) missingAddresses(view *View) []netip.AddrPort {
	skip := map[netip.AddrPort]bool{}
	former := m.KnownAddresses()
	for _, member := range view.Members {
		if member.gossiping() {
			skip[member.Address] = true
		} else {
			former = append(former, member.Address.String())
		}
	}
	var seeds []string
	if m.cfg.Seeds != nil {
		ctx, cancel := context.WithTimeout(m.ctx, seedsTimeout)
		defer cancel()
		seeds = m.cfg.Seeds(ctx)
	}
	var picked []netip.AddrPort
	for _, group := range [][]string{seeds, former} {
		var missing []netip.AddrPort
		for _, name := range group {
			for _, address := range m.lookUp(name) {
				if !skip[address] {
					skip[address], missing = true, append(missing, address)
				}
			}
		}
		rand.Shuffle(len(missing), func(i, j int) { missing[i], missing[j] = missing[j], missing[i] })
		picked = append(picked, missing[:min(len(missing), joinsAtOnce)]...)
	}
	return picked
}

func (m *Mesh) lookUp(name string) []netip.AddrPort {
	if address, err := netip.ParseAddrPort(name); err == nil {
		return []netip.AddrPort{address}
	}
	host, portText, err := net.SplitHostPort(name)
	if err != nil { // a bare name means our own port
		host, portText = name, strconv.Itoa(int(m.socket.advertised.Port()))
	}
	port, _ := strconv.ParseUint(portText, 10, 16)
	ips, err := resolve(m.ctx, host)
	if err != nil {
		m.log.Debug("cannot look up a peer", "name", name, "error", err)
	}
	var found []netip.AddrPort
	for _, ip := range ips {
		if ip.Is4() == m.socket.advertised.Addr().Is4() {
			found = append(found, netip.AddrPortFrom(ip, uint16(port)))
		}
	}
	return found
}

// linkLoop keeps libp2p in step with the roster.
func (m *Mesh) linkLoop() {
	boots := map[string]Member{}
	var epoch uint64
	var linkedAt time.Time
	m.every(linkInterval, func() <-chan struct{} {
		view := m.View()
		for name, was := range boots {
			// A connection to a peer that lost power would look open for minutes.
			if now := view.Member(name); !now.Live() || now.Boot != was.Boot {
				m.closeOlder(was, now)
				delete(boots, name)
			}
		}
		for _, name := range view.Live {
			boots[name] = view.Member(name)
		}
		if view.Epoch != epoch || time.Since(linkedAt) >= linkInterval {
			epoch, linkedAt = view.Epoch, time.Now()
			m.pingAll(view, rank.First(m.cfg.Name, view.Live, linkedPeers), func(member Member) bool { return !m.connected(member) })
		}
		m.streams.drop(func(_ peer.ID, lastUsed time.Time) bool { return time.Since(lastUsed) > reuseWithin })
		m.locator.follow(m.View())
		return view.Outdated
	})
}

func (m *Mesh) closeOlder(was, now Member) {
	for _, conn := range m.host.Network().ConnsToPeer(was.id) {
		// Those opened in the last moments are likely the new process's own.
		if !now.Live() || time.Since(conn.Stat().Opened) > time.Second {
			_ = conn.Close()
		}
	}
}

// probeLoop clears suspicion as soon as a peer answers again.
func (m *Mesh) probeLoop() {
	m.every(probeInterval, func() <-chan struct{} {
		view := m.View()
		names := slices.Clone(view.Live)
		rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
		if m.pingAll(view, names, func(member Member) bool { return member.State == Suspect }) > 0 {
			return nil
		}
		return view.Outdated
	})
}

func (m *Mesh) pingAll(view *View, names []string, wanted func(Member) bool) int {
	var pings sync.WaitGroup
	count := 0
	for _, name := range names {
		if name != m.cfg.Name && count < linkedPeers && wanted(view.Member(name)) {
			count++
			pings.Go(func() { _, _ = Call(m.ctx, m, name, ping, struct{}{}) }) // Call notes the outcome
		}
	}
	pings.Wait()
	return count
}
