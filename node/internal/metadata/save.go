package metadata

import (
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
	"github.com/kuik-mesh/kuik-mesh/node/internal/record"
)

const (
	// saveInterval gathers a burst of changes into one synced write. A kill loses at most these changes, which other peers have.
	saveInterval      = 100 * time.Millisecond
	saveRetryInterval = 2 * time.Second
	// bytesPerChange is roughly what one record adds to a write.
	bytesPerChange = 4 << 10
)

// DiskUse is the size of the records on disk.
func (s *Store) DiskUse() int64 { return s.db.size.Load() }

// DiskFailure says why the records cannot be saved at present, or is nil.
func (s *Store) DiskFailure() error {
	if failure := s.db.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// Save returns once the records are on disk, unless the disk is failing or stalled. They are then saved when it recovers.
func (s *Store) Save() {
	if s.DiskFailure() == nil && !s.disk.Stalled() {
		s.disk.Await(s.flush)
	}
}

// markUnsaved needs mu to be held.
func (s *Store) markUnsaved(key record.Key) {
	s.unsaved[key] = struct{}{}
	select {
	case s.wakeSaver <- struct{}{}:
	default:
	}
}

func (s *Store) saveLoop() {
	retry := time.NewTicker(saveRetryInterval)
	defer retry.Stop()
	for {
		s.flush()
		select {
		case <-time.After(saveInterval):
		case <-s.ctx.Done():
			return
		}
		select {
		case <-s.wakeSaver:
		case <-retry.C:
		case <-s.ctx.Done():
			return
		}
	}
}

func (s *Store) flush() {
	db := s.db
	unlock := db.lock()
	defer unlock()
	if db.closed {
		return
	}
	_ = s.disk.Do(disk.Read, func() error {
		if intact := db.updateSize(); !intact {
			db.close()
		}
		return nil
	})
	mustRewrite := db.bolt == nil
	changes := s.takeUnsaved(mustRewrite)
	if !mustRewrite && len(changes) == 0 {
		return
	}
	err := s.disk.DoLarge(int64(len(changes))*bytesPerChange, func() error {
		defer db.updateSize()
		if mustRewrite {
			return db.rewrite(changes)
		}
		return write(db.bolt, changes)
	})
	if err != nil {
		db.close()
		if s.DiskFailure() == nil {
			s.log.Warn("cannot save the records; serving from memory and trying again", "path", db.path, "error", err)
		}
	}
	db.failure.Store(&err)
}

func (s *Store) takeUnsaved(everything bool) []change {
	s.mu.Lock()
	defer s.mu.Unlock()
	var changes []change
	if everything {
		for _, shard := range s.shards {
			for _, hashed := range shard.entries {
				changes = append(changes, change{hashed.entry.Key(), hashed.entry})
			}
		}
	} else {
		for key := range s.unsaved {
			changes = append(changes, change{key, s.get(key)})
		}
	}
	s.unsaved = map[record.Key]struct{}{}
	// bbolt is much faster with keys in order.
	slices.SortFunc(changes, func(a, b change) int { return a.key.Compare(b.key) })
	return changes
}
