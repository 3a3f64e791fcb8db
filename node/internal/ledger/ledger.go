// Package ledger holds this peer's records, on disk and in step with other peers.
//
// A repository's records live on its keepers, the first peers in rendezvous order,
// whom anybody can work out and ask, and on every peer that has one of its images.
// Pin sets live on all peers. Changes are pushed at once; what a push misses is
// found by comparing summaries, which costs the same however many records there are.
package ledger

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/rank"
)

const keeperCount = 5

// Ledger is safe for concurrent use.
type Ledger struct {
	mesh  *mesh.Mesh
	log   *slog.Logger
	disk  *disk
	calls calls

	mu      sync.Mutex
	repos   map[string]*repository
	pins    map[string][]ownedPin // by repository; nil when outdated
	unsaved map[record.Key]struct{}
	outbox  map[string]map[record.Key]struct{} // by peer; present while its sender runs
	changed func(record.Entry)
	closed  bool
	// sums remembers what summarise found for each partner, until any record changes.
	sums map[string]summary

	save    chan struct{}
	ctx     context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup
}

type entryID struct {
	kind record.Kind
	id   string
}

type stored struct {
	record.Entry
	hashes record.Hashes
	bucket uint8
}

type repository struct {
	entries map[entryID]*stored
	touched time.Time

	// Derived when needed.
	keepers      []string
	keepersEpoch uint64
	claimers     []string // nil when outdated
	demands      demands  // nil when outdated
}

// Open loads the records at path, dropping what is damaged, and registers the
// ledger's calls. A keeper that is silent for patience is passed over.
func Open(path string, m *mesh.Mesh, patience time.Duration, log *slog.Logger) *Ledger {
	l := &Ledger{
		mesh: m, log: log, repos: map[string]*repository{}, unsaved: map[record.Key]struct{}{},
		outbox: map[string]map[record.Key]struct{}{}, changed: func(record.Entry) {}, save: make(chan struct{}, 1),
	}
	l.disk = openDisk(path, log, func(e record.Entry) { l.put(record.Merge(record.Entry{}, e)) })
	l.ctx, l.stop = context.WithCancel(context.Background())
	l.register(patience)
	return l
}

// Start begins to save and to synchronise. changed is told of each entry that changes; it must not block.
func (l *Ledger) Start(changed func(record.Entry)) {
	l.mu.Lock()
	l.changed = changed
	l.mu.Unlock()
	l.workers.Go(l.saveLoop)
	l.workers.Go(l.syncLoop)
}

// Close saves what is left.
func (l *Ledger) Close() {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	l.stop()
	l.workers.Wait()
	l.flush(true)
}

// Write merges updates and sends the results to the peers that follow them, in the background.
func (l *Ledger) Write(updates ...record.Entry) {
	for _, e := range l.merge(updates) {
		l.push(e)
	}
}

// merge returns the entries that changed.
func (l *Ledger) merge(updates []record.Entry) []record.Entry {
	var changed []record.Entry
	for _, update := range updates {
		if err := update.Validate(); err != nil {
			l.log.Debug("ignoring a record", "error", err)
			continue
		}
		l.mu.Lock()
		merged, notify := record.Merge(l.get(update.Key()), update), l.changed
		differs := l.put(merged)
		if differs {
			l.markUnsaved(merged.Key())
		}
		l.mu.Unlock()
		if differs {
			changed = append(changed, merged)
			notify(merged)
		}
	}
	return changed
}

func (l *Ledger) get(key record.Key) record.Entry {
	if repo := l.repos[key.Repo]; repo != nil {
		if s := repo.entries[entryID{key.Kind, key.ID}]; s != nil {
			return s.Entry
		}
	}
	return record.Entry{}
}

// put reports whether the entry differs from the one it replaces.
func (l *Ledger) put(e record.Entry) bool {
	key, hashes := e.Key(), e.Hashes()
	repo := l.repos[key.Repo]
	if repo == nil {
		repo = &repository{entries: map[entryID]*stored{}}
		l.repos[key.Repo] = repo
	}
	id := entryID{key.Kind, key.ID}
	if old := repo.entries[id]; old != nil && old.hashes == hashes && old.SameUnknownFields(e) {
		return false
	}
	repo.entries[id] = &stored{Entry: e, hashes: hashes, bucket: uint8(xxhash.Sum64String(key.String()))}
	l.sums = nil
	repo.touched, repo.claimers, repo.demands = time.Now(), nil, nil
	if e.Pins != nil {
		l.pins = nil
	}
	return true
}

func (l *Ledger) remove(key record.Key) {
	repo := l.repos[key.Repo]
	if repo == nil {
		return
	}
	delete(repo.entries, entryID{key.Kind, key.ID})
	l.sums = nil
	if repo.claimers, repo.demands = nil, nil; len(repo.entries) == 0 {
		delete(l.repos, key.Repo)
	}
	l.markUnsaved(key)
}

func keepersOf(repo string, view *mesh.View) []string {
	return rank.First(repo, view.Live, keeperCount)
}

func (r *repository) keepersIn(name string, view *mesh.View) []string {
	if r.keepers == nil || r.keepersEpoch != view.Epoch {
		r.keepers, r.keepersEpoch = keepersOf(name, view), view.Epoch
	}
	return r.keepers
}

// claimedBy returns the peers that have any of the repository's images, sorted.
func (r *repository) claimedBy() []string {
	if r.claimers == nil {
		r.claimers = []string{}
		for _, s := range r.entries {
			if s.Image == nil {
				continue
			}
			for _, claim := range s.Image.Claims {
				if at, found := slices.BinarySearch(r.claimers, claim.Peer); claim.Present && !found {
					r.claimers = slices.Insert(r.claimers, at, claim.Peer)
				}
			}
		}
	}
	return r.claimers
}

// followedBy reports whether a peer should have the repository's records.
func (r *repository) followedBy(peer, name string, view *mesh.View) bool {
	if name == "" || slices.Contains(r.keepersIn(name, view), peer) {
		return true
	}
	_, claims := slices.BinarySearch(r.claimedBy(), peer)
	return claims
}
