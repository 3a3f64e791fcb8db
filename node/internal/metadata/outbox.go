package metadata

import (
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	// pushDelay gathers the many small changes of one pull into one message.
	pushDelay = 40 * time.Millisecond
	// leisureDelay does the same for changes that no peer is waiting for.
	leisureDelay = 2 * time.Second
	maxOutbox    = 4096
)

type urgency bool

const (
	promptly  urgency = true
	atLeisure urgency = false
)

// outbox is what has yet to be pushed to one peer. The Store's mutex guards it.
type outbox struct {
	updates map[record.Key]record.Entry
	urgent  loop.Signal
}

// enqueue queues an update for some peers. Each has an outbox and a goroutine of its own, so that one that hangs delays no other.
func (s *Store) enqueue(peers []string, update record.Entry, urgency urgency) {
	key := update.Key()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, peer := range peers {
		if peer == s.mesh.Name() || s.closed {
			continue
		}
		box := s.outboxes[peer]
		if box == nil {
			box = &outbox{updates: map[record.Key]record.Entry{}, urgent: loop.NewSignal()}
			s.outboxes[peer] = box
			s.workers.Go(func() { s.sendLoop(peer, box) })
		}
		switch queued, found := box.updates[key]; {
		case found:
			box.updates[key] = record.Merge(queued, update)
		case len(box.updates) < maxOutbox:
			box.updates[key] = update
		default:
			s.syncSoon(peer, syncInterval)
		}
		if urgency == promptly {
			box.urgent.Notify()
		}
	}
}

// sendLoop runs until the peer's outbox is empty.
func (s *Store) sendLoop(peer string, box *outbox) {
	for box.urgent.Wait(s.ctx, leisureDelay) && loop.Sleep(s.ctx, pushDelay) {
		updates := s.nextBatch(peer, box)
		if len(updates) == 0 {
			return
		}
		if _, err := mesh.Call(s.ctx, s.mesh, peer, s.calls.push, updates); err != nil {
			s.makeUpFor(peer, updates)
		}
	}
}

// nextBatch takes one message from a peer's outbox. It removes an outbox that is empty.
func (s *Store) nextBatch(peer string, box *outbox) []record.Entry {
	s.mu.Lock()
	defer s.mu.Unlock()
	var out batch
	for key, update := range box.updates {
		if !out.add(update) {
			box.urgent.Notify()
			break
		}
		delete(box.updates, key)
	}
	if len(out.entries) == 0 {
		delete(s.outboxes, peer)
	}
	return out.entries
}

// makeUpFor has updates that a peer may have missed reach it by a sync or, from a peer that does not follow their shard, by a hand-off.
func (s *Store) makeUpFor(peer string, lost []record.Entry) {
	view := s.mesh.View()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, update := range lost {
		switch shard := s.shards[update.Repo]; {
		case shard == nil:
		case shard.followedBy(s.mesh.Name(), view):
			s.syncSoon(peer, syncInterval)
		case shard.followedBy(peer, view):
			shard.owed = true
		}
	}
}
