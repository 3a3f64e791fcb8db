package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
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
	err := p.store.disk.DoLarge(p.size, func() error {
		if _, err := p.sumsFile.WriteAt(complete.encode(p.digest), 0); err != nil {
			return err
		}
		return p.file.Sync()
	})
	if err != nil {
		return err
	}
	to := p.store.path(p.digest)
	replaced, err := p.moveIntoPlace(to)
	if replaced != nil {
		defer replaced.Close()
	}
	if err != nil {
		return err
	}
	return p.store.disk.Do(disk.Write, func() error { return syncDirectory(filepath.Dir(to)) })
}

// moveIntoPlace renames the files to the blob's path and indexes the blob. If the blob was already stored, it returns
// the old file. Closing that frees its blocks, which would otherwise hold up other renames.
func (p *Sparse) moveIntoPlace(to string) (replaced *os.File, err error) {
	s := p.store
	from := s.partialPath(p.name)
	unlock := s.lockRenaming()
	defer unlock()
	s.vacateRenamingLocked(to)
	err = s.disk.Do(disk.Write, func() error {
		if _, err := os.Stat(filepath.Dir(to)); err != nil {
			if err := s.makeDirectories(); err != nil {
				return err
			}
		}
		replaced, _ = os.Open(to) // usually there is none
		return errors.Join(os.Rename(from+sumsSuffix, to+sumsSuffix), os.Rename(from, to))
	})
	if err != nil {
		return replaced, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.detached, to) // if the old files were detached during the rename, the path is no longer theirs
	if old, stored := s.blobs[p.digest]; stored {
		s.used -= Footprint(old.size)
	}
	s.blobs[p.digest] = entry{p.size, time.Now().UnixNano()}
	p.reserved.footprint = 0 // the reserved space now belongs to the blob
	return replaced, nil
}

func syncDirectory(path string) error {
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	defer directory.Close()
	return directory.Sync()
}
