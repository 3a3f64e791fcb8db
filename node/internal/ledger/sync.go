package ledger

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/capability"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	bucketCount = 256
	// A peer compares with one partner at each calmGap, and at each busyGap after the mesh has changed.
	calmGap = 2 * time.Second
	busyGap = 50 * time.Millisecond
	// catchUpPartners is how many are compared at the quicker pace.
	catchUpPartners = 16
	maxHashes       = 1 << 15
	maxSummaries    = 64
	maxRounds       = 64
)

// Two peers compare the entries that both should have. Buckets are by key, and sums are XORs of entry hashes.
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

// schemaWith returns the newest schema that both this peer and the partner know. Its hashes are the ones that they compare.
func schemaWith(partner mesh.Member) record.Schema {
	if partner.Capabilities.Has(capability.AbsenceRecords) {
		return record.SchemaAbsences
	}
	return record.SchemaFirst
}

// shared visits the entries that both this peer and the partner follow. The caller holds mu.
func (l *Ledger) shared(partner string, view *mesh.View, visit func(*stored)) {
	for name, repo := range l.repos {
		if repo.followedBy(partner, name, view) && repo.followedBy(l.mesh.Name(), name, view) {
			for _, s := range repo.entries {
				visit(s)
			}
		}
	}
}

func (l *Ledger) summarise(partner string) (buckets []uint64, sum uint64) {
	view := l.mesh.View()
	l.mu.Lock()
	defer l.mu.Unlock()
	if known, found := l.sums[partner]; found && known.epoch == view.Epoch {
		return known.buckets, known.sum
	}
	buckets = make([]uint64, bucketCount)
	schema := schemaWith(view.Member(partner))
	l.shared(partner, view, func(s *stored) {
		buckets[s.bucket] ^= s.hashes[schema]
		sum ^= s.hashes[schema]
	})
	if len(l.sums) == 0 || len(l.sums) >= maxSummaries {
		l.sums = map[string]summary{}
	}
	l.sums[partner] = summary{view.Epoch, buckets, sum}
	return buckets, sum
}

func (l *Ledger) inBuckets(partner string, buckets []byte) []*stored {
	var wanted [bucketCount]bool
	for _, bucket := range buckets {
		wanted[bucket] = true
	}
	var found []*stored
	view := l.mesh.View()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.shared(partner, view, func(s *stored) {
		if wanted[s.bucket] {
			found = append(found, s)
		}
	})
	return found
}

func (l *Ledger) answerSummary(_ context.Context, from mesh.Member, request summaryRequest) (summaryReply, error) {
	if buckets, sum := l.summarise(from.Name); sum != request.Sum {
		return summaryReply{buckets}, nil
	}
	return summaryReply{}, nil
}

func (l *Ledger) answerDifference(_ context.Context, from mesh.Member, request differenceRequest) (differenceReply, error) {
	onlyTheirs := make(map[uint64]bool, len(request.Have))
	for _, hash := range request.Have {
		onlyTheirs[hash] = true
	}
	var reply differenceReply
	var out batch
	for _, s := range l.inBuckets(from.Name, request.Buckets) {
		if hash := s.hashes[schemaWith(from)]; onlyTheirs[hash] {
			delete(onlyTheirs, hash)
		} else if !out.add(s.Entry) {
			reply.More = true
		}
	}
	reply.Entries = out.entries
	for hash := range onlyTheirs {
		reply.Want = append(reply.Want, hash)
	}
	return reply, nil
}

// compare makes this peer and a partner agree, and reports whether there was more than one exchange could carry.
func (l *Ledger) compare(partner string) (more bool, err error) {
	mine, sum := l.summarise(partner)
	theirs, err := mesh.Call(l.ctx, l.mesh, partner, l.calls.summary, summaryRequest{sum})
	if err != nil || len(theirs.Buckets) != bucketCount {
		return false, err
	}
	var request differenceRequest
	for _, bucket := range rand.Perm(bucketCount) {
		if mine[bucket] != theirs.Buckets[bucket] {
			request.Buckets = append(request.Buckets, byte(bucket))
		}
	}
	have := l.inBuckets(partner, request.Buckets)
	for len(have) > maxHashes && len(request.Buckets) > 1 {
		request.Buckets, more = request.Buckets[:len(request.Buckets)/2], true
		have = l.inBuckets(partner, request.Buckets)
	}
	byHash := make(map[uint64]record.Entry, len(have))
	schema := schemaWith(l.mesh.View().Member(partner))
	for _, s := range have {
		request.Have = append(request.Have, s.hashes[schema])
		byHash[s.hashes[schema]] = s.Entry
	}
	reply, err := mesh.Call(l.ctx, l.mesh, partner, l.calls.difference, request)
	if err != nil {
		return false, err
	}
	l.Receive(reply.Entries...)
	var out batch
	for _, hash := range reply.Want {
		if e, known := byHash[hash]; known && !out.add(e) {
			more = true
		}
	}
	if len(out.entries) > 0 {
		_, err = mesh.Call(l.ctx, l.mesh, partner, l.calls.push, out.entries)
	}
	return more || reply.More, err
}

// partners lists the peers worth comparing with, shuffled: first those that share a repository, then a few others for the pins.
func (l *Ledger) partners(view *mesh.View) []string {
	sharing := map[string]bool{}
	l.mu.Lock()
	for name, repo := range l.repos {
		if len(sharing) >= len(view.Members) {
			break
		}
		for _, peer := range slices.Concat(repo.keepersIn(name, view), repo.claimedBy()) {
			sharing[peer] = true
		}
	}
	l.mu.Unlock()
	var first, others []string
	for _, i := range rand.Perm(len(view.Live)) {
		switch peer := view.Live[i]; {
		case peer == l.mesh.Name():
		case sharing[peer]:
			first = append(first, peer)
		case len(others) < catchUpPartners:
			others = append(others, peer)
		}
	}
	return append(first, others...)
}

func (l *Ledger) syncLoop() {
	var queue []string
	var epoch uint64
	hurried := 0
	next := time.Now()
	for {
		view := l.mesh.View()
		if view.Epoch != epoch {
			epoch, queue, hurried = view.Epoch, l.partners(view), catchUpPartners
			next = time.Now().Add(busyGap)
		}
		select {
		case <-l.ctx.Done():
			return
		case <-view.Outdated:
			if time.Now().Before(next) {
				continue
			}
		case <-time.After(time.Until(next)):
		}
		if len(queue) == 0 {
			queue, hurried = l.partners(view), 0
		}
		if len(queue) > 0 {
			l.syncWith(view.Member(queue[0]))
			queue = queue[1:]
		}
		gap := calmGap
		if hurried--; hurried > 0 && len(queue) > 0 {
			gap = busyGap
		}
		next = time.Now().Add(gap)
	}
}

func (l *Ledger) syncWith(partner mesh.Member) {
	for round := 0; partner.Responsive() && round < maxRounds; round++ {
		more, err := l.compare(partner.Name)
		if err != nil {
			l.log.Debug("cannot compare records", "error", err)
		}
		if err != nil || !more {
			return
		}
	}
}
