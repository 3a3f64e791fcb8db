package dht

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"sort"

	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
)

// Member is a live peer.
type Member struct {
	rpc.Target
	// Boot differs for each start of its process, which loses the announcements that it had.
	Boot int64
}

// point is a place in Kademlia's key space. The distance between two is their XOR.
type point [sha256.Size]byte

func pointOf(name []byte) point { return sha256.Sum256(name) }

func (p *point) bit(i int) bool { return p[i/8]&(0x80>>(i%8)) != 0 }

// table is an immutable routing table that has every member.
type table struct {
	entries []entry // sorted by point
}

type entry struct {
	point  point
	member Member
}

func newTable(members []Member) *table {
	t := &table{entries: make([]entry, len(members))}
	for i, m := range members {
		t.entries[i] = entry{pointOf([]byte(m.ID)), m}
	}
	slices.SortFunc(t.entries, func(a, b entry) int { return bytes.Compare(a.point[:], b.point[:]) })
	return t
}

func (t *table) has(id peer.ID) bool {
	_, found := slices.BinarySearchFunc(t.entries, pointOf([]byte(id)), func(e entry, p point) int { return bytes.Compare(e.point[:], p[:]) })
	return found
}

// closest returns up to count members, the closest first.
func (t *table) closest(to point, count int) []Member {
	return appendClosest(make([]Member, 0, count), t.entries, &to, 0)
}

// appendClosest fills found to its capacity from entries, which agree in the bits before the given one.
func appendClosest(found []Member, entries []entry, to *point, bit int) []Member {
	if len(entries) == 0 || len(found) == cap(found) {
		return found
	}
	// Two names with one key have one point.
	if len(entries) == 1 || bit == 8*len(to) {
		return append(found, entries[0].member)
	}
	split := sort.Search(len(entries), func(i int) bool { return entries[i].point.bit(bit) })
	near, far := entries[:split], entries[split:]
	if to.bit(bit) {
		near, far = far, near
	}
	return appendClosest(appendClosest(found, near, to, bit+1), far, to, bit+1)
}
