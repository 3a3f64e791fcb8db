package store

import (
	"fmt"
	"os"
	"sync"

	"github.com/opencontainers/go-digest"
)

// Remove deletes a blob unless it is being read, and reports whether it is gone.
func (s *Store) Remove(d digest.Digest) bool {
	unlink, absent := s.detachUnlessRead(d)
	unlink()
	return absent
}

// Detach is the quick first step of Remove, for a caller that holds a lock of its own. It makes
// the blob absent, unless it is being read. The blob may be downloaded again at once.
//
// The caller must then call unlink, which is never nil, with no lock held. It deletes the files,
// which can take seconds for a large blob, and only then subtracts them from Used.
// If the process stops between the two steps, the next Open deletes the files.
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

// detachFilesLocked renames a content file and its checksum file, so that a new download can use their
// names. unlink deletes the renamed files and subtracts footprint from Used. Call it without the lock.
//
// Errors of deletion are ignored, because the next Open finds whatever is left.
func (s *Store) detachFilesLocked(path string, footprint int64) (unlink func()) {
	var detached []string
	for _, from := range []string{path, path + sumsSuffix} {
		// The new name is that of a checksum file without content, which Open deletes in every release.
		s.renamed++
		to := fmt.Sprintf("%s.removed-%d%s", path, s.renamed, sumsSuffix)
		err := os.Rename(from, to)
		if err == nil {
			detached = append(detached, to)
		} else if !isNotExist(err) {
			// A full disk may have no room for the new name, and deleting must still free space.
			_ = s.removeAll(from)
		}
	}
	return sync.OnceFunc(func() {
		for _, path := range detached {
			_ = s.removeAll(path)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.used -= footprint
	})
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
	unlink()
	s.onDamaged(d)
	return err
}
