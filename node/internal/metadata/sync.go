package metadata

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	bucketCount  = 256
	maxHashes    = 1 << 15 // in one request
	maxSummaries = 64      // in the cache
	maxRounds    = 64      // with one partner in a row
)

// Two peers sync the entries that both follow. Each entry falls into a bucket by its key, and a sum is the XOR of entry hashes.
// The peers compare one sum, then the sums of the buckets, and then the hashes within the buckets that differ.
type (
	summaryRequest struct {
		Sum uint64 `cbor:"Sum"`
	}
	summaryReply struct {
		Buckets []uint64 `cbor:"Buckets"` // empty when the sums agree
	}

	differenceRequest struct {
		Buckets []byte   `cbor:"Buckets"`
		Have    []uint64 `cbor:"Have"`
	}
	differenceReply struct {
		Entries []record.Entry `cbor:"Entries"`
		Want    []uint64       `cbor:"Want"`
		More    bool           `cbor:"More"`
	}
)

type summary struct {
	epoch   uint64
	buckets []uint64
	sum     uint64
}

func (s *Store) syncWith(partner mesh.Member) {
	for round := 0; partner.Responsive() && round < maxRounds; round++ {
		more, err := s.syncRound(partner)
		if err != nil {
			s.log.Debug("cannot compare records", "error", err)
			s.mu.Lock()
			s.syncSoon(partner.Name, distantInterval)
			s.mu.Unlock()
		}
		if err != nil || !more {
			return
		}
	}
}

// syncRound exchanges the entries that differ, and reports whether there were more than one round could carry.
func (s *Store) syncRound(partner mesh.Member) (more bool, err error) {
	ours := s.summarize(partner.Name)
	theirs, err := mesh.Call(s.ctx, s.mesh, partner.Name, s.calls.summary, summaryRequest{ours.sum})
	if err != nil || len(theirs.Buckets) != bucketCount {
		return false, err
	}
	var request differenceRequest
	for _, bucket := range rand.Perm(bucketCount) {
		if ours.buckets[bucket] != theirs.Buckets[bucket] {
			request.Buckets = append(request.Buckets, byte(bucket))
		}
	}
	have := s.inBuckets(partner.Name, request.Buckets)
	for len(have) > maxHashes && len(request.Buckets) > 1 {
		more = true
		request.Buckets = request.Buckets[:len(request.Buckets)/2]
		have = s.inBuckets(partner.Name, request.Buckets)
	}
	request.Have = hashesOf(have, schemaWith(partner))
	reply, err := mesh.Call(s.ctx, s.mesh, partner.Name, s.calls.difference, request)
	if err != nil {
		return false, err
	}
	s.Receive(reply.Entries...)

	var out batch
	slices.Sort(reply.Want)
	for i, hashed := range have {
		if _, wanted := slices.BinarySearch(reply.Want, request.Have[i]); wanted && !out.add(hashed.entry) {
			more = true
		}
	}
	if len(out.entries) > 0 {
		_, err = mesh.Call(s.ctx, s.mesh, partner.Name, s.calls.push, out.entries)
	}
	return more || reply.More, err
}

func (s *Store) handleSummary(_ context.Context, from mesh.Member, request summaryRequest) (summaryReply, error) {
	if ours := s.summarize(from.Name); ours.sum != request.Sum {
		return summaryReply{ours.buckets}, nil
	}
	return summaryReply{}, nil
}

func (s *Store) handleDifference(_ context.Context, from mesh.Member, request differenceRequest) (differenceReply, error) {
	onlyTheirs := make(map[uint64]bool, len(request.Have))
	for _, hash := range request.Have {
		onlyTheirs[hash] = true
	}
	var out batch
	more := false
	for _, hashed := range s.inBuckets(from.Name, request.Buckets) {
		if hash := hashed.hashes[schemaWith(from)]; onlyTheirs[hash] {
			delete(onlyTheirs, hash)
		} else if !out.add(hashed.entry) {
			more = true
		}
	}
	return differenceReply{Entries: out.entries, Want: slices.Collect(maps.Keys(onlyTheirs)), More: more}, nil
}

// visitShared visits the entries that both this peer and the partner follow. The caller holds mu.
func (s *Store) visitShared(partner string, view *mesh.View, visit func(*hashedEntry)) {
	for _, shard := range s.shards {
		if shard.followedBy(partner, view) && shard.followedBy(s.mesh.Name(), view) {
			for _, hashed := range shard.entries {
				visit(hashed)
			}
		}
	}
}

func (s *Store) summarize(partner string) summary {
	view := s.mesh.View()
	s.mu.Lock()
	defer s.mu.Unlock()
	if cached, found := s.summaries[partner]; found && cached.epoch == view.Epoch {
		return cached
	}
	result := summary{epoch: view.Epoch, buckets: make([]uint64, bucketCount)}
	schema := schemaWith(view.Member(partner))
	s.visitShared(partner, view, func(hashed *hashedEntry) {
		result.buckets[hashed.bucket] ^= hashed.hashes[schema]
		result.sum ^= hashed.hashes[schema]
	})
	if s.summaries == nil || len(s.summaries) >= maxSummaries {
		s.summaries = map[string]summary{}
	}
	s.summaries[partner] = result
	return result
}

func (s *Store) inBuckets(partner string, buckets []byte) []*hashedEntry {
	var wanted [bucketCount]bool
	for _, bucket := range buckets {
		wanted[bucket] = true
	}
	var found []*hashedEntry
	view := s.mesh.View()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.visitShared(partner, view, func(hashed *hashedEntry) {
		if wanted[hashed.bucket] {
			found = append(found, hashed)
		}
	})
	return found
}
