package dht

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/ipfs/go-datastore"
	"github.com/ipfs/go-datastore/query"
)

const (
	maxAnnouncedKeys   = 1 << 15
	maxProvidersPerKey = 16
)

// providerStore holds the DHT's announcements, under /providers/KEY/PEER. The
// library's default store has no bound and copies all of itself for each lookup.
type providerStore struct {
	datastore.NullDatastore

	mu    sync.Mutex
	byKey *simplelru.LRU[string, []announcement]
}

type announcement struct {
	peer string
	time []byte
}

func newProviderStore() *providerStore {
	byKey, _ := simplelru.NewLRU[string, []announcement](maxAnnouncedKeys, nil) // fails only for a size below 1
	return &providerStore{byKey: byKey}
}

func (s *providerStore) Delete(ctx context.Context, key datastore.Key) error {
	return s.Put(ctx, key, nil)
}

// Put replaces a peer's announcement of a key. A nil value removes it.
func (s *providerStore) Put(_ context.Context, key datastore.Key, value []byte) error {
	content := key.Parent().String()
	peer := strings.Clone(key.BaseNamespace()) // a substring would keep the whole key in memory
	s.mu.Lock()
	defer s.mu.Unlock()
	all, _ := s.byKey.Peek(content)
	all = slices.DeleteFunc(all, func(a announcement) bool { return a.peer == peer })
	if value != nil {
		all = append(all, announcement{peer, value})
	}
	s.byKey.Add(content, all[max(0, len(all)-maxProvidersPerKey):])
	return nil
}

// Query returns the announcements for one key. The library's periodic sweep over all keys gets no results, and
// need not: the library drops expired announcements when it reads them, and the store's bound removes the others.
func (s *providerStore) Query(_ context.Context, q query.Query) (query.Results, error) {
	content := datastore.NewKey(q.Prefix).String()
	s.mu.Lock()
	defer s.mu.Unlock()
	all, _ := s.byKey.Get(content)
	entries := make([]query.Entry, len(all))
	for i, a := range all {
		entries[i] = query.Entry{Key: content + "/" + a.peer, Value: a.time}
	}
	return query.ResultsWithEntries(q, entries), nil
}

func (s *providerStore) Batch(context.Context) (datastore.Batch, error) {
	return datastore.NewBasicBatch(s), nil
}
