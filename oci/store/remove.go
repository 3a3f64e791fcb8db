package store

import (
	"fmt"
	"os"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
)

// Remove deletes a blob unless it is being read, and reports whether it is gone.
func (s *Store) Remove(d digest.Digest) bool {
	unlink, absent := s.detachUnlessRead(d)
	unlink()
	return absent
}

// Detach is the first step of Remove, for a caller that holds a lock of its own. It makes the blob
// absent, unless it is being read, and does not touch the disk. The blob may be downloaded again at once.
//
// The caller must then call unlink, which is never nil, with no lock held. It deletes the files,
// which can take seconds for a large blob, and only then subtracts them from Used.
// If the process stops between the two steps, the next Open may find the blob again.
func (s *Store) Detach(d digest.Digest) (unlink func()) {
	unlink, _ = s.detachUnlessRead(d)
	return unlink
}

func (s *Store) detachUnlessRead(d digest.Digest) (unlink func(), absent bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.readers[d] > 0 {
		return func() {}, false
	}
	return s.detachBlobLocked(d), true
}

func (s *Store) detachBlobLocked(d digest.Digest) (unlink func()) {
	e, ok := s.blobs[d]
	if !ok {
		return func() {}
	}
	delete(s.blobs, d)
	return s.detachFilesLocked(s.path(d), Footprint(e.size))
}

// removal is a content file and its checksum file that are to be deleted.
type removal struct {
	footprint int64
	// renamed are the files' new paths, once vacate has run.
	renamed []string
}

// detachFilesLocked marks a content file and its checksum file for removal. unlink deletes
// them and subtracts footprint from Used. Call it without the lock.
//
// Errors of deletion are ignored, because the next Open finds whatever is left.
func (s *Store) detachFilesLocked(path string, footprint int64) (unlink func()) {
	r := &removal{footprint: footprint}
	s.detached[path] = r
	return sync.OnceFunc(func() {
		s.vacate(path)
		for _, renamed := range r.renamed {
			_ = s.disk.DoLarge(footprint, func() error { return s.removeAll(renamed) })
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.used -= footprint
	})
}

func (s *Store) lockRenaming() (unlock func()) {
	s.renaming <- struct{}{}
	return func() { <-s.renaming }
}

// vacate renames the detached files at a path, if there are any, so that a new download can use their names.
func (s *Store) vacate(path string) {
	unlock := s.lockRenaming()
	defer unlock()
	s.vacateRenamingLocked(path)
}

func (s *Store) vacateRenamingLocked(path string) {
	s.mu.Lock()
	r, closed := s.detached[path], s.closed
	delete(s.detached, path)
	s.mu.Unlock()
	if r == nil || closed {
		return
	}
	for _, from := range []string{path, path + sumsSuffix} {
		// The new name is that of a checksum file without content, which Open deletes in every release.
		s.renamed++
		to := fmt.Sprintf("%s.removed-%d%s", path, s.renamed, sumsSuffix)
		err := s.disk.Do(disk.Write, func() error { return os.Rename(from, to) })
		if err == nil {
			r.renamed = append(r.renamed, to)
		} else if !isNotExist(err) {
			// A full disk may have no room for the new name, and deleting must still free space.
			_ = s.disk.DoLarge(r.footprint, func() error { return s.removeAll(from) })
		}
	}
}

// drop removes a damaged blob, unless a new download has replaced it in the meantime. The error wraps ErrDamaged.
func (s *Store) drop(d digest.Digest, damaged entry, cause error) error {
	err := fmt.Errorf("%s: %w: %w", d, ErrDamaged, cause)
	s.mu.Lock()
	if s.blobs[d] != damaged {
		s.mu.Unlock()
		return err
	}
	unlink := s.detachBlobLocked(d)
	s.mu.Unlock()
	s.disk.Await(unlink)
	s.onDamaged(d)
	return err
}
