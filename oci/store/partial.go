package store

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io/fs"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/opencontainers/go-digest"
)

// partial is the space accounting of an unfinished blob.
type partial struct {
	footprint   int64
	writing     bool
	lastWritten time.Time
	onDisk      atomic.Int64
}

// partialName returns the file name of an unfinished blob. It includes the scope, so that one scope never resumes from
// another's unverified bytes.
func partialName(scope string, d digest.Digest) string {
	sum := sha256.Sum256([]byte(scope))
	return fmt.Sprintf("%s-%s-%s", hex.EncodeToString(sum[:12]), d.Algorithm(), d.Encoded())
}

func (s *Store) partialPath(name string) string { return filepath.Join(s.dir, "partial", name) }

func (s *Store) indexPartials() error {
	return indexDirectory(s.partialPath(""), func(info fs.FileInfo) bool {
		footprint := Footprint(sizeWithoutHoles(info))
		s.partials[info.Name()] = &partial{footprint: footprint, lastWritten: info.ModTime()}
		s.used += footprint
		return true
	})
}

func (s *Store) reserve(name string, size, limit int64) (*partial, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, fs.ErrClosed
	}
	more := Footprint(size)
	if old := s.partials[name]; old != nil {
		if old.writing {
			return nil, ErrBusy
		}
		more -= old.footprint
	}
	if s.used+more > limit {
		return nil, ErrNoRoom
	}
	s.used += more
	s.partials[name] = &partial{footprint: Footprint(size), writing: true}
	return s.partials[name], nil
}

// suspend ends the writing of a partial and keeps that many bytes for a later resume.
// If it keeps none, unlink deletes the files.
func (s *Store) suspend(name string, kept int64) (unlink func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.partials[name]
	s.used -= p.footprint
	if kept == 0 {
		delete(s.partials, name)
		// The space that was only reserved is free at once, and the rest after the unlink.
		written := min(p.footprint, p.onDisk.Load())
		s.used += written
		return s.detachFilesLocked(s.partialPath(name), written)
	}
	s.partials[name] = &partial{footprint: Footprint(kept), lastWritten: time.Now()}
	s.used += Footprint(kept)
	return func() {}
}

// DropPartials deletes the unfinished blobs that nobody has written to since the given time.
func (s *Store) DropPartials(idleSince time.Time) {
	var unlinks []func()
	s.mu.Lock()
	for name, p := range s.partials {
		if !p.writing && p.lastWritten.Before(idleSince) {
			delete(s.partials, name)
			unlinks = append(unlinks, s.detachFilesLocked(s.partialPath(name), p.footprint))
		}
	}
	s.mu.Unlock()
	for _, unlink := range unlinks {
		unlink()
	}
}

// Unwritten returns the part of Used that is reserved for blobs being written, and is still free on the disk.
func (s *Store) Unwritten() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	var total int64
	for _, p := range s.partials {
		if p.writing {
			total += max(0, p.footprint-p.onDisk.Load())
		}
	}
	return total
}
