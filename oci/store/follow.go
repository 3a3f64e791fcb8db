package store

import (
	"context"
	"fmt"
	"io"
)

type follower struct {
	*Writer
	buffer *chunk
}

// Follow returns a reader of the blob while it is being written, and after. It
// gets the last byte only once the digest is verified, so a wrong blob never
// looks whole. It fails with ErrAborted if the Writer has ended.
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
	return &follower{Writer: w}, nil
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
		// Holding a small blob back costs nothing, and lets a bad source be replaced unseen.
		return 0
	default:
		return min(w.written, w.size-1)
	}
}

func (f *follower) Size() int64   { return f.size }
func (f *follower) Label() string { return f.label }

func (f *follower) Next(ctx context.Context, offset int64) ([]byte, error) {
	f.mu.Lock()
	for f.failure == nil && !f.verified && offset >= f.availableLocked() {
		wake := f.wake
		f.mu.Unlock()
		select {
		case <-wake:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		f.mu.Lock()
	}
	if f.failure != nil || offset >= f.size {
		defer f.mu.Unlock()
		if f.failure != nil {
			return nil, f.failure
		}
		return nil, io.EOF
	}
	if f.buffer == nil {
		f.buffer = f.store.takeChunk()
	}
	index := offset / ChunkSize
	from, to := offset%ChunkSize, min(ChunkSize, f.availableLocked()-index*ChunkSize)
	if index == int64(len(f.chunks)) {
		defer f.mu.Unlock()
		copy(f.buffer[from:], f.tail[from:to]) // in its place, so that Replay finds the chunk's start before it
		return f.buffer[from:to], nil
	}
	want := f.chunks[index]
	f.mu.Unlock()
	data, err := readCheckedChunk(f.file, f.buffer, index, f.size, want)
	if err != nil {
		// The copy is dropped when it is next read whole, by the same checksum.
		return nil, fmt.Errorf("%s: %w: %w", f.digest, ErrDamaged, err)
	}
	return data[from:to], nil
}

func (f *follower) Close() {
	if f.buffer != nil {
		f.store.chunks.Put(f.buffer)
		f.buffer = nil
	}
	f.store.doneReading(f.digest)
	f.release()
}
