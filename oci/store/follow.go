package store

import (
	"context"
	"io"
)

// follower reads a blob while its Writer is still receiving it.
type follower struct {
	writer *Writer
	buffer *chunk
}

// Follow returns a reader of the blob that works while it is being written, and after. The last byte is returned only
// once the digest is verified, so a wrong blob never looks complete. It fails with ErrAborted if the Writer has ended.
func (w *Writer) Follow() (Reader, error) {
	w.mu.Lock()
	ended := w.tail == nil
	if !ended {
		w.users++
	}
	w.mu.Unlock()
	if ended {
		return nil, ErrAborted
	}
	w.sparse.store.Hold(w.sparse.digest) // until Close
	return &follower{writer: w}, nil
}

// Available is the number of bytes that followers can have now.
func (w *Writer) Available() int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.availableLocked()
}

func (w *Writer) availableLocked() int64 {
	switch {
	case w.verified:
		return w.sparse.size
	case w.sparse.size <= ChunkSize:
		// A small blob is withheld until it is verified. That adds little delay, and lets a bad source be replaced
		// before a follower has read from it.
		return 0
	default:
		return min(w.written, w.sparse.size-1)
	}
}

func (f *follower) Size() int64   { return f.writer.sparse.size }
func (f *follower) Label() string { return f.writer.sparse.label }

func (f *follower) Next(ctx context.Context, offset int64) ([]byte, error) {
	w := f.writer
	w.mu.Lock()
	for w.failure == nil && !w.verified && offset >= w.availableLocked() {
		wake := w.wake
		w.mu.Unlock()
		select {
		case <-wake:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		w.mu.Lock()
	}
	if w.failure != nil || offset >= w.sparse.size {
		defer w.mu.Unlock()
		if w.failure != nil {
			return nil, w.failure
		}
		return nil, io.EOF
	}
	if f.buffer == nil {
		f.buffer = w.sparse.store.takeChunk()
	}
	index := offset / ChunkSize
	from := offset % ChunkSize
	to := min(ChunkSize, w.availableLocked()-index*ChunkSize)
	if index == w.chunks {
		defer w.mu.Unlock()
		copy(f.buffer[from:], w.tail[from:to])
		return f.buffer[from:to], nil
	}
	w.mu.Unlock()
	data, err := w.sparse.ReadChunk(index, f.buffer[:])
	if err != nil {
		return nil, err
	}
	return data[from:to], nil
}

func (f *follower) Close() {
	w := f.writer
	if f.buffer != nil {
		w.sparse.store.chunks.Put(f.buffer)
		f.buffer = nil
	}
	w.sparse.store.doneReading(w.sparse.digest)
	w.release()
}
