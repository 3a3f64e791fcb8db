package sim

import (
	"slices"
	"sync"
	"time"

	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

const (
	shardOwners = 5
	// In a mesh of more than allOwnersMesh, a peer reads from one shard owner, and turns to the others only if that one is slow.
	allOwnersMesh = 32
	dhtOwners     = 3
	// rankedAhead is how many peers are ranked for a key before a caller's suspects are left out.
	rankedAhead = 12
)

// firstFor returns the first n peers for a key, among those that p does not suspect.
func (m *mesh) firstFor(p *peer, key string, n int) []string {
	v := m.viewOf(p.seen.side)
	if v.ranked[key] == nil {
		v.ranked[key] = rank.First(key, v.names, rankedAhead)
	}
	names := v.ranked[key]
	if suspects := len(m.suspectsOf(p)); suspects > 0 {
		if suspects+n > rankedAhead {
			names = rank.First(key, v.names, suspects+n)
		}
		names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return m.suspects(p, m.named(name)) })
	}
	return names[:min(len(names), n)]
}

// readRecords calls then once p has read a repository's records from its shard owners, or has given up on them.
func (m *mesh) readRecords(p *peer, repo string, then func()) {
	owners := m.firstFor(p, repo, shardOwners)
	if len(m.viewOf(p.seen.side).live) > allOwnersMesh && !slices.Contains(owners, p.name) {
		m.readHedged(p, rank.Order(p.name, owners), then)
		return
	}
	pending := len(owners)
	for _, name := range owners {
		m.query(p, m.named(name), func(bool) {
			pending--
			if pending == 0 {
				then()
			}
		})
	}
}

// readHedged asks the first owner, the second after half the timeout, and the rest after three quarters of it.
func (m *mesh) readHedged(p *peer, owners []string, then func()) {
	over := false
	pending := 0
	var start func(count int)
	start = func(count int) {
		for ; !over && count > 0 && len(owners) > 0; count-- {
			owner := m.named(owners[0])
			owners = owners[1:]
			pending++
			m.query(p, owner, func(answered bool) {
				pending--
				if !over && (answered || pending+len(owners) == 0) {
					over = true
					then()
				}
				start(1)
			})
		}
	}
	start(1)
	timeout := m.world.scenario.Peer.Timeout
	m.world.after(p.node, timeout/2, func() { start(1) })
	m.world.after(p.node, timeout*3/4, func() { start(shardOwners) })
}

// findInDHT asks a blob's owners in the DHT for its holders. It ends when one has named some, all have been heard, or patience has run out.
func (m *mesh) findInDHT(p *peer, b *blob, patience time.Duration, then func(holders []*peer)) {
	var found []*peer
	finish := sync.OnceFunc(func() { then(found) })
	m.world.after(p.node, patience, finish)
	if fixed := m.world.scenario.Model.Lookup; fixed > 0 {
		m.world.after(p.node, fixed, func() {
			found = m.someHolders(p, b)
			finish()
		})
		return
	}
	owners := m.firstFor(p, "dht/"+b.digest, dhtOwners)
	pending := len(owners)
	for _, name := range owners {
		m.queryOverConnection(p, m.named(name), func(answered bool) {
			pending--
			if answered {
				found = m.someHolders(p, b)
			}
			if len(found) > 0 || pending == 0 {
				finish()
			}
		})
	}
}

// someHolders lists some of the peers that have a blob and that p can reach.
func (m *mesh) someHolders(p *peer, b *blob) (found []*peer) {
	all := m.stored[b]
	if len(all) == 0 {
		return nil
	}
	for i, start := 0, m.world.chance.IntN(len(all)); i < len(all) && len(found) < wave.EnoughHolders; i++ {
		if other := all[(start+i)%len(all)]; p.reaches(other.node) {
			found = append(found, other)
		}
	}
	return found
}
