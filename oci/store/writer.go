package store

import (
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
)

const (
	maxBlobSize = 1 << 40
	// Followers are woken after wakeBytes new bytes, or after wakeDelay if there are fewer. Waking them for each TLS
	// record would cost more than the copying.
	wakeBytes = 64 << 10
	wakeDelay = 10 * time.Millisecond
	// sumsBatch is how many checksums are saved at a time, and so how many chunks a resumed download may have to fetch
	// again after a crash.
	sumsBatch = 4
)

// Writer receives one blob. One goroutine writes; any may call Offset and Follow.
type Writer struct {
	store    *Store
	name     string
	reserved *partial
	digest   digest.Digest
	size     int64
	label    string
	file     *os.File
	sumsFile *os.File
	hash     hash.Hash
	saved    int // the number of checksums that are in sumsFile
	wakeSoon *time.Timer

	mu       sync.Mutex
	chunks   []uint32 // the checksums of the chunks that are in file
	tail     *chunk   // the bytes after those
	written  int64
	woken    int64 // written, when followers were last woken
	wake     chan struct{}
	verified bool
	failure  error
	users    int // the writer and its followers; the last closes file
}

// Create starts a blob, or resumes what an earlier Writer of the same scope has written of it. label is stored with the
// blob. The error wraps ErrNoRoom if Used would exceed limit.
func (s *Store) Create(scope string, d digest.Digest, size int64, label string, limit int64) (*Writer, error) {
	if err := d.Validate(); err != nil {
		return nil, fmt.Errorf("digest %q: %w", d, err)
	}
	if size < 0 || size > maxBlobSize || len(label) > maxLabelSize {
		return nil, fmt.Errorf("%w for a blob of %d bytes", ErrNoRoom, size)
	}
	w := &Writer{
		store: s, name: partialName(scope, d), digest: d, size: size, label: label,
		hash: d.Algorithm().Hash(), wake: make(chan struct{}), users: 1,
	}
	var err error
	w.reserved, err = s.reserve(w.name, size, limit)
	if err != nil {
		return nil, err
	}
	w.tail = s.takeChunk()
	w.wakeSoon = time.AfterFunc(time.Hour, w.wakeFollowers)
	if err := w.resume(); err != nil {
		w.end(err, 0)
		return nil, fmt.Errorf("%w: %w", ErrDisk, err)
	}
	return w, nil
}

// resume keeps the leading chunks that still match their checksums.
func (w *Writer) resume() (err error) {
	path := w.store.partialPath(w.name)
	w.file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		// A directory may have been deleted, or something else may be at the file's path.
		_ = os.RemoveAll(path) // the second OpenFile reports what is still wrong
		_ = os.RemoveAll(path + sumsSuffix)
		if err := w.store.makeDirectories(); err != nil {
			return err
		}
		w.file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
	}
	old, _ := readSums(path, w.digest, w.size) // none, if they are unreadable
	for index, want := range old.chunks {
		data, err := readCheckedChunk(w.file, w.tail, int64(index), w.size, want)
		if err != nil || w.written+int64(len(data)) == w.size {
			break
		}
		_, _ = w.hash.Write(data) // hashes never fail
		w.chunks = append(w.chunks, want)
		w.written += ChunkSize
	}
	w.woken = w.written
	w.saved = len(w.chunks)
	w.reserved.onDisk.Store(w.written)
	if err := w.file.Truncate(w.written); err != nil {
		return err
	}
	w.sumsFile, err = os.OpenFile(path+sumsSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = w.sumsFile.Write(sums{size: w.size, label: w.label, chunks: w.chunks}.encode(w.digest))
	return err
}

// Offset is the number of bytes received so far.
func (w *Writer) Offset() int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.written
}

// Fill reads the rest of the blob from source. If source ends early the error
// wraps io.ErrUnexpectedEOF, and Fill may be called again with another source.
// A fault of our own disk wraps ErrDisk.
func (w *Writer) Fill(source io.Reader) error {
	for w.written < w.size {
		start := w.written % ChunkSize
		// Followers read only below written, so this needs no lock.
		n, err := source.Read(w.tail[start:min(ChunkSize, start+w.size-w.written)])
		if n > 0 {
			if err := w.received(start + int64(n)); err != nil {
				return fmt.Errorf("%w: %w", ErrDisk, err)
			}
		}
		if err != nil && w.written < w.size {
			if errors.Is(err, io.EOF) {
				err = io.ErrUnexpectedEOF
			}
			return fmt.Errorf("ended after %d of %d bytes: %w", w.written, w.size, err)
		}
	}
	return nil
}

// received records that the tail has grown to length, writes it to the file if it is full, and wakes followers.
func (w *Writer) received(length int64) error {
	start := int64(len(w.chunks)) * ChunkSize
	full := length == ChunkSize || start+length == w.size
	var sum uint32
	if full {
		if _, err := w.file.WriteAt(w.tail[:length], start); err != nil {
			return err
		}
		sum = checksum(w.tail[:length])
		w.reserved.onDisk.Store(start + length)
	}
	w.mu.Lock()
	wasCaughtUp := w.woken == w.written
	w.written = start + length
	if full {
		w.chunks = append(w.chunks, sum)
	}
	if w.written-w.woken >= wakeBytes {
		w.wakeLocked()
	} else if wasCaughtUp {
		w.wakeSoon.Reset(wakeDelay)
	}
	w.mu.Unlock()
	if !full {
		return nil
	}
	_, _ = w.hash.Write(w.tail[:length]) // hashes never fail
	if len(w.chunks)-w.saved >= sumsBatch {
		return w.saveSums()
	}
	return nil
}

func (w *Writer) saveSums() error {
	_, err := w.sumsFile.Write(encodeChunks(w.chunks[w.saved:]))
	w.saved = len(w.chunks)
	return err
}

func (w *Writer) wakeFollowers() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.woken != w.written {
		w.wakeLocked()
	}
}

func (w *Writer) wakeLocked() {
	w.woken = w.written
	close(w.wake)
	w.wake = make(chan struct{})
}

// Commit checks the digest, lets followers finish, and makes the blob durable and
// visible. It ends the Writer. On ErrMismatch nothing is kept and followers fail.
func (w *Writer) Commit() error {
	if got := digest.NewDigest(w.digest.Algorithm(), w.hash); w.written != w.size || got != w.digest {
		err := fmt.Errorf("%w: asked for %s and got %s", ErrMismatch, w.digest, got)
		w.end(err, 0)
		return err
	}
	w.mu.Lock()
	w.verified = true
	w.wakeLocked()
	w.mu.Unlock()
	err := w.publish()
	w.end(nil, 0)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrDisk, err)
	}
	return nil
}

func (w *Writer) publish() error {
	// The checksums are not synced, because Open can rebuild them.
	complete := sums{size: w.size, label: w.label, chunks: w.chunks, complete: true}
	if _, err := w.sumsFile.WriteAt(complete.encode(w.digest), 0); err != nil {
		return err
	}
	if err := w.file.Sync(); err != nil {
		return err
	}
	to := w.store.path(w.digest)
	if _, err := os.Stat(filepath.Dir(to)); err != nil {
		if err := w.store.makeDirectories(); err != nil {
			return err
		}
	}
	unlinkReplaced, err := w.moveIntoPlace(to)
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
func (w *Writer) moveIntoPlace(to string) (unlinkReplaced func(), err error) {
	s := w.store
	from := s.partialPath(w.name)
	s.mu.Lock()
	defer s.mu.Unlock()
	unlinkReplaced = s.detachBlobLocked(w.digest)
	if err := errors.Join(os.Rename(from+sumsSuffix, to+sumsSuffix), os.Rename(from, to)); err != nil {
		return unlinkReplaced, err
	}
	s.blobs[w.digest] = entry{w.size, time.Now().UnixNano()}
	w.reserved.footprint = 0 // the reserved space now belongs to the blob
	return unlinkReplaced, nil
}

// Suspend ends the Writer and keeps the complete chunks for a later resume. Followers fail with ErrAborted.
func (w *Writer) Suspend() {
	kept := int64(len(w.chunks)) * ChunkSize
	if w.saveSums() != nil {
		kept = 0
	}
	w.end(ErrAborted, kept)
}

// Discard ends the Writer and keeps nothing. Followers fail with ErrAborted.
func (w *Writer) Discard() { w.end(ErrAborted, 0) }

func (w *Writer) end(failure error, kept int64) {
	w.wakeSoon.Stop()
	_ = w.sumsFile.Close() // its content is checked before it is trusted
	unlink := w.store.suspend(w.name, kept)
	w.mu.Lock()
	w.failure = failure
	w.store.chunks.Put(w.tail)
	w.tail = nil
	w.wakeLocked()
	w.mu.Unlock()
	w.release()
	unlink()
}

// release closes the file when its last user is done. It does so without the lock,
// because closing a file that has been unlinked is what frees its blocks.
func (w *Writer) release() {
	w.mu.Lock()
	w.users--
	last := w.users == 0
	w.mu.Unlock()
	if last {
		_ = w.file.Close() // Commit has synced it, and otherwise its content is checked before use
	}
}
