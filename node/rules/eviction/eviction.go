// Package eviction decides which replicas a peer evicts when it needs disk space. It does no I/O.
package eviction

import (
	"cmp"
	"slices"
	"time"
)

// Class orders replicas for eviction. Lower classes are evicted first.
type Class uint8

// The classes.
const (
	Garbage   Class = iota // expired, evicted, or content that no record lists
	Fragment               // an incomplete replica
	Surplus                // a replica beyond the wanted number
	Wanted                 // a wanted replica of an unpinned image
	Protected              // pinned and wanted, in use, or promised to another peer
)

// Blob is stored content.
type Blob struct {
	Digest string
	Size   int64
}

// Copy is a replica: the blobs that a peer stores of one image.
type Copy[ID comparable] struct {
	ID       ID
	Class    Class
	LastUsed time.Time
	Blobs    []Blob
}

// Request says how much space to free, and what may be evicted for it.
type Request struct {
	// Bytes must be freed. Up to Spare more are freed if that evicts no wanted replica,
	// so that the next request may need no eviction.
	Bytes, Spare int64
	// DisplaceBefore allows evicting wanted replicas that were last used before it. The zero time allows none.
	DisplaceBefore time.Time
	// Partial accepts freeing less than Bytes. Without it, nothing is evicted unless Bytes can be freed.
	Partial bool
	// Reading reports whether a blob is being read, and so cannot be deleted.
	Reading func(digest string) bool
}

// Choose picks replicas to evict, by class and then least recently used first. It also returns those
// of their blobs that no remaining replica needs. ok reports whether deleting them frees enough.
func Choose[ID comparable](replicas []Copy[ID], r Request) (victims []Copy[ID], blobs []Blob, ok bool) {
	users := map[string]int{}
	for _, c := range replicas {
		for _, blob := range c.Blobs {
			users[blob.Digest]++
		}
	}
	order := slices.Clone(replicas)
	slices.SortStableFunc(order, func(a, b Copy[ID]) int { return cmp.Or(cmp.Compare(a.Class, b.Class), a.LastUsed.Compare(b.LastUsed)) })
	var freed int64
	for _, c := range order {
		evictable := c.Class != Protected && (c.Class != Wanted || freed < r.Bytes && c.LastUsed.Before(r.DisplaceBefore))
		if freed >= r.Bytes+r.Spare || !evictable {
			break
		}
		victims = append(victims, c)
		for _, blob := range c.Blobs {
			users[blob.Digest]--
			if users[blob.Digest] == 0 && !r.Reading(blob.Digest) {
				blobs = append(blobs, blob)
				freed += blob.Size
			}
		}
	}
	if freed < r.Bytes && !r.Partial {
		return nil, nil, false
	}
	// Keep a replica if none of its blobs is deleted, because evicting it would free nothing.
	going := map[string]bool{}
	for _, blob := range blobs {
		going[blob.Digest] = true
	}
	victims = slices.DeleteFunc(victims, func(c Copy[ID]) bool {
		return c.Class != Garbage && !slices.ContainsFunc(c.Blobs, func(b Blob) bool { return going[b.Digest] })
	})
	return victims, blobs, freed >= r.Bytes
}
