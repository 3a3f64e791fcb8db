package store

import (
	"context"
	"fmt"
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
	w.store.Hold(w.digest) // until Close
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
		return w.size
	case w.size <= ChunkSize:
		// A small blob is withheld until it is verified. That adds little delay, and lets a bad source be replaced
		// before a follower has read from it.
		return 0
	default:
		return min(w.written, w.size-1)
	}
}

func (f *follower) Size() int64   { return f.writer.size }
func (f *follower) Label() string { return f.writer.label }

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
	if w.failure != nil || offset >= w.size {
		defer w.mu.Unlock()
		if w.failure != nil {
			return nil, w.failure
		}
		return nil, io.EOF
	}
	if f.buffer == nil {
		f.buffer = w.store.takeChunk()
	}
	index := offset / ChunkSize
	from := offset % ChunkSize
	to := min(ChunkSize, w.availableLocked()-index*ChunkSize)
	if index == int64(len(w.chunks)) {
		defer w.mu.Unlock()
		copy(f.buffer[from:], w.tail[from:to]) // at the same position, so that Replay finds the start of the chunk before it
		return f.buffer[from:to], nil
	}
	want := w.chunks[index]
	w.mu.Unlock()
	data, err := readCheckedChunk(w.file, f.buffer, index, w.size, want)
	if err != nil {
		// The same checksum fails again when the committed blob is next read, and that removes the blob.
		return nil, fmt.Errorf("%s: %w: %w", w.digest, ErrDamaged, err)
	}
	return data[from:to], nil
}

func (f *follower) Close() {
	w := f.writer
	if f.buffer != nil {
		w.store.chunks.Put(f.buffer)
		f.buffer = nil
	}
	w.store.doneReading(w.digest)
	w.release()
}
