package dht

import (
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"github.com/libp2p/go-libp2p/core/peer"
)

const (
	maxStoredKeys      = 1 << 15
	maxProvidersPerKey = 16
)

// providerStore holds the announcements that this peer has received. It is safe for concurrent use.
type providerStore struct {
	mu    sync.Mutex
	byKey *simplelru.LRU[point, []provider]
}

type provider struct {
	id          peer.ID
	announcedAt time.Time
}

func newProviderStore() *providerStore {
	byKey, _ := simplelru.NewLRU[point, []provider](maxStoredKeys, nil) // fails only for a size below 1
	return &providerStore{byKey: byKey}
}

func (s *providerStore) add(key point, id peer.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	all, _ := s.byKey.Peek(key)
	all = slices.DeleteFunc(all, func(p provider) bool { return p.id == id })
	if len(all) == maxProvidersPerKey {
		all = slices.Delete(all, 0, 1)
	}
	s.byKey.Add(key, append(all, provider{id, time.Now()}))
}

// get returns the providers whose announcements have not expired, the newest first.
func (s *providerStore) get(key point) (ids []peer.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	all, _ := s.byKey.Get(key)
	for _, p := range slices.Backward(all) {
		if time.Since(p.announcedAt) < announcementLifetime {
			ids = append(ids, p.id)
		}
	}
	return ids
}
