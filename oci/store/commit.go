package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/opencontainers/go-digest"
)

// Commit makes the blob durable and visible, and ends the Sparse. got is the digest that the caller computed
// over the chunks. On ErrMismatch nothing is kept.
func (p *Sparse) Commit(got digest.Digest) error {
	if p.ended {
		return ErrAborted
	}
	defer p.Discard() // after a successful publish there is nothing left to discard
	if err := p.verify(got); err != nil {
		return err
	}
	if err := p.publish(); err != nil {
		return fmt.Errorf("%w: %w", ErrDisk, err)
	}
	return nil
}

func (p *Sparse) verify(got digest.Digest) error {
	if got != p.digest {
		return fmt.Errorf("%w: asked for %s and got %s", ErrMismatch, p.digest, got)
	}
	if written := p.reserved.onDisk.Load(); written != p.size {
		return fmt.Errorf("%w: only %d of the %d bytes of %s were written", ErrMismatch, written, p.size, p.digest)
	}
	return nil
}

func (p *Sparse) publish() error {
	// The checksums are not synced, because Open can rebuild them.
	complete := sums{size: p.size, label: p.label, chunks: p.sums, complete: true}
	if _, err := p.sumsFile.WriteAt(complete.encode(p.digest), 0); err != nil {
		return err
	}
	if err := p.file.Sync(); err != nil {
		return err
	}
	to := p.store.path(p.digest)
	if _, err := os.Stat(filepath.Dir(to)); err != nil {
		if err := p.store.makeDirectories(); err != nil {
			return err
		}
	}
	unlinkReplaced, err := p.moveIntoPlace(to)
	defer unlinkReplaced()
	if err != nil {
		return err
	}
	directory, err := os.Open(filepath.Dir(to))
	if err != nil {
		return err
	}
	defer directory.Close()
	return directory.Sync()
}

// moveIntoPlace renames the files to the blob's path and indexes the blob. If the
// blob was already stored, unlinkReplaced deletes the old files.
func (p *Sparse) moveIntoPlace(to string) (unlinkReplaced func(), err error) {
	s := p.store
	from := s.partialPath(p.name)
	s.mu.Lock()
	defer s.mu.Unlock()
	unlinkReplaced = s.detachBlobLocked(p.digest)
	if err := errors.Join(os.Rename(from+sumsSuffix, to+sumsSuffix), os.Rename(from, to)); err != nil {
		return unlinkReplaced, err
	}
	s.blobs[p.digest] = entry{p.size, time.Now().UnixNano()}
	p.reserved.footprint = 0 // the reserved space now belongs to the blob
	return unlinkReplaced, nil
}
