package metadata

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// maxRecipients bounds the peers that one change is pushed to. The others get it when they sync.
	maxRecipients = 12
	// pushDelay gathers the many small changes of one pull into one message.
	pushDelay = 40 * time.Millisecond
	maxOutbox = 4096
	// Past manyReplicas, a push carries only this peer's own replica status.
	manyReplicas = 64
)

// Write merges updates, and pushes the entries that changed to their followers in the background.
func (s *Store) Write(updates ...record.Entry) {
	for _, e := range s.merge(updates) {
		s.push(e)
	}
}

// Publish is Write for updates that the next request on any peer must see: it waits until
// the shard owners have them. All updates must belong to one repository.
func (s *Store) Publish(ctx context.Context, updates ...record.Entry) {
	changed := s.merge(updates)
	if len(changed) == 0 {
		return
	}
	view := s.mesh.View()
	reached := s.callEach(responsive(view, ownersOf(changed[0].Repo, view)), func(peer string) error {
		_, err := mesh.Call(ctx, s.mesh, peer, s.calls.publish, changed)
		return err
	})
	for _, e := range changed {
		s.pushTo(e.Key(), slices.DeleteFunc(s.recipients(e), func(peer string) bool { return slices.Contains(reached, peer) }))
	}
}

// Receive merges entries that came from another peer.
func (s *Store) Receive(entries ...record.Entry) {
	for _, e := range s.merge(entries) {
		// Every peer needs the pins, and in a large mesh their writer has reached only a few.
		if e.Pins != nil && len(s.mesh.View().Live) > maxRecipients {
			s.push(e)
		}
	}
}

func (s *Store) handlePush(_ context.Context, _ mesh.Member, entries []record.Entry) (struct{}, error) {
	s.Receive(entries...)
	return struct{}{}, nil
}

// Resend pushes an entry to its followers again.
func (s *Store) Resend(key record.Key) {
	if e := s.Get(key); e != (record.Entry{}) {
		s.push(e)
	}
}

func (s *Store) push(e record.Entry) { s.pushTo(e.Key(), s.recipients(e)) }

// recipients returns the shard owners, and a random sample of the entry's other followers.
func (s *Store) recipients(e record.Entry) []string {
	view := s.mesh.View()
	var others []string
	switch {
	case e.Pins != nil:
		others = slices.Clone(view.Live)
	case e.Image != nil:
		for _, status := range e.Image.Replicas {
			if status.Present {
				others = append(others, status.Peer)
			}
		}
	default:
		s.mu.Lock()
		if shard := s.shards[e.Repo]; shard != nil {
			others = slices.Clone(shard.peersWithReplicas())
		}
		s.mu.Unlock()
	}
	rand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	peers := ownersOf(e.Repo, view)
	for _, peer := range others {
		if len(peers) < maxRecipients && view.Member(peer).Live() && !slices.Contains(peers, peer) {
			peers = append(peers, peer)
		}
	}
	return peers
}

// pushTo queues an entry for some peers. Each has a queue and a goroutine of its own, so that one that hangs delays no other.
func (s *Store) pushTo(key record.Key, peers []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, peer := range peers {
		if peer == s.mesh.Name() || s.closed {
			continue
		}
		if s.outbox[peer] == nil {
			s.outbox[peer] = map[record.Key]struct{}{}
			s.workers.Go(func() { s.sendLoop(peer) })
		}
		if len(s.outbox[peer]) < maxOutbox {
			s.outbox[peer][key] = struct{}{}
		}
	}
}

// sendLoop runs until the peer's queue is empty.
func (s *Store) sendLoop(peer string) {
	for {
		select {
		case <-time.After(pushDelay):
		case <-s.ctx.Done():
		}
		entries := s.nextBatch(peer)
		if len(entries) == 0 {
			return
		}
		_, _ = mesh.Call(s.ctx, s.mesh, peer, s.calls.push, entries) // the next sync makes up for a failure
	}
}

// nextBatch takes one message from a peer's queue. It removes a queue that is empty.
func (s *Store) nextBatch(peer string) []record.Entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	var out batch
	for key := range s.outbox[peer] {
		if e := s.get(key); e != (record.Entry{}) && !out.add(s.withoutOthersStatuses(e)) {
			break
		}
		delete(s.outbox[peer], key)
	}
	if len(out.entries) == 0 {
		delete(s.outbox, peer)
	}
	return out.entries
}

// withoutOthersStatuses trims a large image record, so that in a rollout each node does not send every node's replica status.
func (s *Store) withoutOthersStatuses(e record.Entry) record.Entry {
	if e.Image != nil && len(e.Image.Replicas) > manyReplicas {
		trimmed := *e.Image
		trimmed.Replicas = slices.DeleteFunc(slices.Clone(trimmed.Replicas), func(r record.ReplicaStatus) bool { return r.Peer != s.mesh.Name() })
		e.Image = &trimmed
	}
	return e
}
