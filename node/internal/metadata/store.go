// Package metadata stores this peer's records on disk, and keeps them in sync with other peers.
//
// A repository's records live on its shard owners, which are the first peers in rendezvous order and so
// can be found by anybody, and on every peer that they list as having one of its images. Those peers follow the
// repository. All peers follow the pin sets. A change is pushed at once. What a push misses is found by comparing
// checksums, which costs the same however many records there are.
//
// In a large mesh a record lists only the wanted replicas and a sample of the others. The rest are unlisted: their
// peers keep the record as they last saw it, and have them listed when they are needed. Each peer deals with one
// of a shard's owners, its home owner, and what all peers must learn is flooded from neighbour to neighbour.
package metadata

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

// pinShard stands in for the repository of pin sets, which have none.
const pinShard = ""

// Store is safe for concurrent use.
type Store struct {
	mesh        *mesh.Mesh
	log         *slog.Logger
	db          *database
	disk        *disk.Monitor
	calls       calls
	peerTimeout time.Duration
	useStep     time.Duration
	onChange    func(record.Entry)

	// admitting lets one replica at a time take a place in a sample. It is locked before mu.
	admitting sync.Mutex

	mu       sync.Mutex
	shards   map[string]*shard     // by repository
	pinIndex map[string][]ownedPin // by repository; nil when outdated
	turnover turnover
	unsaved  map[record.Key]struct{}
	unlisted map[record.ImageID]*unlistedReplica
	outboxes map[string]*outbox   // by peer; present while the goroutine that sends to it runs
	behind   map[string]time.Time // when to sync with a peer out of turn
	checks   map[string]*check    // by query
	closed   bool
	// summaries caches the summary for each partner, until any record changes.
	summaries map[string]summary

	wakeSyncer, wakeEnlister loop.Signal

	wakeSaver chan struct{}
	ctx       context.Context
	stop      context.CancelFunc
	workers   sync.WaitGroup
}

// Config is what a Store works with.
type Config struct {
	// Path is the database file.
	Path string
	Disk *disk.Monitor
	Mesh *mesh.Mesh
	// PeerTimeout is how long a pull waits for a shard owner.
	PeerTimeout time.Duration
	// Expiry is how long an unused image is kept.
	Expiry time.Duration
	// OnChange is called with each entry that changes. It must not block.
	OnChange func(record.Entry)
	Log      *slog.Logger
}

// Open loads the records, dropping any that are damaged, and registers the store's calls.
func Open(cfg Config) *Store {
	s := &Store{
		mesh:         cfg.Mesh,
		log:          cfg.Log,
		disk:         cfg.Disk,
		calls:        newCalls(cfg.PeerTimeout),
		peerTimeout:  cfg.PeerTimeout,
		useStep:      min(maxUseStep, cfg.Expiry/usesPerExpiry),
		onChange:     cfg.OnChange,
		shards:       map[string]*shard{},
		unsaved:      map[record.Key]struct{}{},
		unlisted:     map[record.ImageID]*unlistedReplica{},
		outboxes:     map[string]*outbox{},
		behind:       map[string]time.Time{},
		checks:       map[string]*check{},
		wakeSyncer:   loop.NewSignal(),
		wakeEnlister: loop.NewSignal(),
		wakeSaver:    make(chan struct{}, 1),
	}
	s.db = openDatabase(cfg.Path, cfg.Log, func(e record.Entry) { s.put(record.Merge(record.Entry{}, e)) })
	for _, shard := range s.shards {
		shard.owed = !shard.hasUnlisted()
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	mesh.Handle(s.mesh, s.calls.lookup, s.handleLookup)
	mesh.Handle(s.mesh, s.calls.push, s.handlePush)
	mesh.Handle(s.mesh, s.calls.summary, s.handleSummary)
	mesh.Handle(s.mesh, s.calls.difference, s.handleDifference)
	mesh.Handle(s.mesh, s.calls.read, s.handleRead)
	mesh.Handle(s.mesh, s.calls.relay, s.handleRelay)
	mesh.Handle(s.mesh, s.calls.enlist, s.handleEnlist)
	return s
}

// Start begins to save the records and to sync them.
func (s *Store) Start() {
	s.workers.Go(s.saveLoop)
	s.workers.Go(s.syncLoop)
	s.workers.Go(s.enlistLoop)
}

// Close stops the background work and saves what is unsaved.
func (s *Store) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.stop()
	s.workers.Wait()
	s.flush()
	s.db.shutDown()
}

// merge applies updates, and returns those that changed an entry.
func (s *Store) merge(updates []record.Entry) []applied {
	var changes []applied
	view := s.mesh.View()
	for _, update := range updates {
		if err := update.Validate(); err != nil {
			s.log.Debug("ignoring a record", "error", err)
			continue
		}
		change, differs := s.mergeOne(update, view)
		if !differs {
			continue
		}
		changes = append(changes, change)
		s.onChange(change.merged)
		if change.merged.Image != nil {
			s.followIfListed(change, view)
		}
	}
	return changes
}

func (s *Store) mergeOne(update record.Entry, view *mesh.View) (_ applied, differs bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.get(update.Key())
	// A peer that has not yet collected an empty pin set must not bring it back.
	if old == (record.Entry{}) && s.isExpiredPinSet(update, time.Now()) {
		return applied{}, false
	}
	change := applied{old: old, update: update, merged: record.Merge(old, update)}
	if change.merged.Image != nil {
		change.merged.Image = s.withSampleApplied(change.merged.Image, view)
	}
	if !s.put(change.merged) {
		return change, false
	}
	s.markUnsaved(update.Key())
	if change.merged.Image != nil {
		s.reviewUnlisted(change.merged, view)
		if change.sought() {
			s.enlistWithin(update.ImageID(), perPeer(urgentWindowPerPeer, view))
		}
	}
	return change, true
}

// get, put and remove need mu to be held.
func (s *Store) get(key record.Key) record.Entry {
	if shard := s.shards[key.Repo]; shard != nil {
		if found := shard.entries[entryID{key.Kind, key.ID}]; found != nil {
			return found.entry
		}
	}
	return record.Entry{}
}

// put reports whether the entry differs from the one that it replaces.
func (s *Store) put(e record.Entry) bool {
	key := e.Key()
	if s.shards[key.Repo] == nil {
		s.shards[key.Repo] = &shard{repo: key.Repo, turnover: &s.turnover, entries: map[entryID]*hashedEntry{}}
	}
	shard := s.shards[key.Repo]
	id := entryID{key.Kind, key.ID}
	hashes := e.Hashes()
	if old := shard.entries[id]; old != nil && old.hashes == hashes && old.entry.SameUnhashedFields(e) {
		return false
	}
	if key.Kind == record.KindImage && shard.entries[id] == nil {
		shard.images++
	}
	shard.entries[id] = &hashedEntry{entry: e, hashes: hashes, bucket: uint8(xxhash.Sum64String(key.String()))}
	shard.modified = time.Now()
	s.dropCaches(shard)
	if e.Image != nil {
		s.trackUnlisted(e)
	}
	return true
}

func (s *Store) remove(key record.Key) {
	shard := s.shards[key.Repo]
	if shard == nil {
		return
	}
	id := entryID{key.Kind, key.ID}
	if key.Kind == record.KindImage && shard.entries[id] != nil {
		shard.images--
		delete(s.unlisted, shard.entries[id].entry.ImageID())
	}
	delete(shard.entries, id)
	if len(shard.entries) == 0 {
		delete(s.shards, key.Repo)
	}
	s.dropCaches(shard)
	s.markUnsaved(key)
}

// dropCaches forgets all that was derived from a shard's entries.
func (s *Store) dropCaches(changed *shard) {
	changed.replicaPeers = nil
	changed.demands = nil
	s.summaries = nil
	if changed.repo == pinShard {
		s.pinIndex = nil
	}
}
