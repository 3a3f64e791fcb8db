package store

import (
	"errors"
	"io"
	"os"
)

// Replay writes again what a Reader has handed out, in order, from the first byte up to end. It works after the
// Reader has failed, until it is closed. So whoever goes on from another copy can verify the whole, and need not hash before.
func Replay(r Reader, to io.Writer, end int64) error {
	switch r := r.(type) {
	case *blobReader:
		return r.store.replayChunks(r.file, r.entry.size, r.sums.chunks, to, end)
	case *follower:
		r.mu.Lock()
		chunks := r.chunks
		r.mu.Unlock()
		// The last, unfinished chunk may never have reached the disk.
		rest := end % ChunkSize
		if err := r.store.replayChunks(r.file, r.size, chunks, to, end-rest); err != nil || rest == 0 {
			return err
		}
		_, err := to.Write(r.buffer[:rest])
		return err
	default:
		return errors.ErrUnsupported
	}
}

func (s *Store) replayChunks(file *os.File, size int64, checksums []uint32, to io.Writer, end int64) error {
	buffer := s.takeChunk()
	defer s.chunks.Put(buffer)
	for index := range chunkCount(end) {
		data, err := readCheckedChunk(file, buffer, index, size, checksums[index])
		if err != nil {
			return err
		}
		if _, err := to.Write(data[:min(int64(len(data)), end-index*ChunkSize)]); err != nil {
			return err
		}
	}
	return nil
}
