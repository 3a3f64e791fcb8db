package store

import (
	"errors"
	"fmt"
	"hash"
	"io"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
)

const (
	// Followers are woken after wakeBytes new bytes, or after wakeDelay if there are fewer. Waking them for each TLS
	// record would cost more than the copying.
	wakeBytes = 64 << 10
	wakeDelay = 10 * time.Millisecond
)

// Writer receives one blob in order. One goroutine writes; any may call Offset and Follow.
type Writer struct {
	sparse   *Sparse
	hash     hash.Hash
	wakeSoon *time.Timer

	mu       sync.Mutex
	chunks   int64  // the number of leading chunks that are in sparse
	tail     *chunk // the bytes after those
	written  int64
	woken    int64 // written, when followers were last woken
	wake     chan struct{}
	verified bool
	failure  error
	users    int // the writer and its followers; the last closes sparse
}

// Create starts a blob, or resumes what an earlier Writer of the same scope has written of it. label is stored with the
// blob. The error wraps ErrNoRoom if Used would exceed limit.
func (s *Store) Create(scope string, d digest.Digest, size int64, label string, limit int64) (*Writer, error) {
	p, err := s.CreateSparse(scope, d, size, label, limit)
	if err != nil {
		return nil, err
	}
	return p.Writer()
}

// Writer returns a Writer that continues after the leading chunks that still match their checksums.
// The Writer ends and closes the Sparse.
func (p *Sparse) Writer() (*Writer, error) {
	if p.ended {
		return nil, ErrAborted
	}
	p.releaseHold() // each follower takes its own
	w := &Writer{sparse: p, hash: p.digest.Algorithm().Hash(), tail: p.store.takeChunk(), wake: make(chan struct{}), users: 1}
	for w.chunks < chunkCount(p.size)-1 {
		data, err := p.ReadChunk(w.chunks, w.tail[:])
		if err != nil {
			break
		}
		_, _ = w.hash.Write(data) // hashes never fail
		w.chunks++
	}
	w.written = w.chunks * ChunkSize
	w.woken = w.written
	w.wakeSoon = time.AfterFunc(time.Hour, w.wakeFollowers)
	return w, nil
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
	for w.written < w.sparse.size {
		start := w.written % ChunkSize
		// Followers read only below written, so this needs no lock.
		n, err := source.Read(w.tail[start:min(ChunkSize, start+w.sparse.size-w.written)])
		if n > 0 {
			if err := w.received(start + int64(n)); err != nil {
				return err
			}
		}
		if err != nil && w.written < w.sparse.size {
			if errors.Is(err, io.EOF) {
				err = io.ErrUnexpectedEOF
			}
			return fmt.Errorf("ended after %d of %d bytes: %w", w.written, w.sparse.size, err)
		}
	}
	return nil
}

// received records that the tail has grown to length, writes it to the file if it is full, and wakes followers.
func (w *Writer) received(length int64) error {
	start := w.chunks * ChunkSize
	full := length == ChunkSize || start+length == w.sparse.size
	if full {
		if err := w.sparse.WriteChunk(w.chunks, w.tail[:length]); err != nil {
			return err
		}
	}
	w.mu.Lock()
	wasCaughtUp := w.woken == w.written
	w.written = start + length
	if full {
		w.chunks++
	}
	if w.written-w.woken >= wakeBytes {
		w.wakeLocked()
	} else if wasCaughtUp {
		w.wakeSoon.Reset(wakeDelay)
	}
	w.mu.Unlock()
	if full {
		_, _ = w.hash.Write(w.tail[:length]) // hashes never fail
	}
	return nil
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
	got := digest.NewDigest(w.sparse.digest.Algorithm(), w.hash)
	if err := w.sparse.verify(got); err != nil {
		w.sparse.Discard()
		w.end(err)
		return err
	}
	w.mu.Lock()
	w.verified = true
	w.wakeLocked()
	w.mu.Unlock()
	defer w.end(nil)
	return w.sparse.Commit(got)
}

// Suspend ends the Writer and keeps the complete chunks for a later resume. Followers fail with ErrAborted.
func (w *Writer) Suspend() {
	w.sparse.Suspend()
	w.end(ErrAborted)
}

// Discard ends the Writer and keeps nothing. Followers fail with ErrAborted.
func (w *Writer) Discard() {
	w.sparse.Discard()
	w.end(ErrAborted)
}

func (w *Writer) end(failure error) {
	w.wakeSoon.Stop()
	w.mu.Lock()
	w.failure = failure
	w.sparse.store.chunks.Put(w.tail)
	w.tail = nil
	w.wakeLocked()
	w.mu.Unlock()
	w.release()
}

// release closes the file when its last user is done. It does so without the lock,
// because closing a file that has been unlinked is what frees its blocks.
func (w *Writer) release() {
	w.mu.Lock()
	w.users--
	last := w.users == 0
	w.mu.Unlock()
	if last {
		w.sparse.Close()
	}
}
