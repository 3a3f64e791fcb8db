// Package rank orders peers by rendezvous hashing, so that every peer can work
// out, without asking, who is responsible for a key. Removing a peer never
// reorders the others. The hash is part of the peer protocol.
package rank

import (
	"cmp"
	"math"
	"slices"

	"github.com/cespare/xxhash/v2"
)

// Key is a key prepared for scoring many peers.
type Key uint64

// KeyOf prepares a key.
func KeyOf(key string) Key { return Key(xxhash.Sum64String(key)) }

// Score is a peer's priority for the key. Higher is better.
func (k Key) Score(peer string) uint64 {
	// The finalizer of SplitMix64 makes the scores of one key independent of another's.
	x := uint64(k) ^ xxhash.Sum64String(peer)
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// Weighted is Score for peers of different sizes: each comes first for a share
// of the keys that is proportional to its weight.
func (k Key) Weighted(peer string, weight int64) float64 {
	uniform := (float64(k.Score(peer)>>12) + 0.5) / (1 << 52)
	return -float64(max(weight, 1)) / math.Log(uniform)
}

// Order returns all the peers, best first.
func Order(key string, peers []string) []string { return First(key, peers, len(peers)) }

// First returns the best n peers, best first.
func First(key string, peers []string, n int) []string {
	type scored struct {
		name  string
		score uint64
	}
	better := func(a, b scored) int { return cmp.Or(cmp.Compare(b.score, a.score), cmp.Compare(a.name, b.name)) }
	k := KeyOf(key)
	best := make([]scored, 0, min(n, len(peers))+1)
	for _, name := range peers {
		candidate := scored{name, k.Score(name)}
		if len(best) == n && (n == 0 || better(candidate, best[n-1]) > 0) {
			continue
		}
		at, _ := slices.BinarySearchFunc(best, candidate, better)
		best = slices.Insert(best, at, candidate)
		best = best[:min(n, len(best))]
	}
	names := make([]string, len(best))
	for i, s := range best {
		names[i] = s.name
	}
	return names
}

// Among reports whether a peer, which must be one of peers, is one of the First n. It stops
// at the nth better one, so for most keys it looks at few peers however many there are.
func Among(key, peer string, peers []string, n int) bool {
	k := KeyOf(key)
	own := k.Score(peer)
	better := 0
	for _, name := range peers {
		if score := k.Score(name); score > own || score == own && name < peer {
			better++
		}
		if better >= n {
			return false
		}
	}
	return true
}
