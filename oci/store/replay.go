package store

import (
	"errors"
	"io"
	"os"
	"slices"
)

// Replay writes the bytes that a Reader has already returned, from the first up to end. It works after the Reader has
// failed, until it is closed. A caller that continues from another source can thus verify the complete blob, without
// hashing every read in advance.
func Replay(r Reader, to io.Writer, end int64) error {
	switch r := r.(type) {
	case *blobReader:
		return r.store.replayChunks(r.file, r.entry.size, r.sums.chunks, to, end)
	case *follower:
		p := r.writer.sparse
		p.mu.Lock()
		chunks := slices.Clone(p.sums)
		p.mu.Unlock()
		// The last, unfinished chunk may never have reached the disk.
		rest := end % ChunkSize
		if err := p.store.replayChunks(p.file, p.size, chunks, to, end-rest); err != nil || rest == 0 {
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
		data, err := readCheckedChunk(file, buffer[:], index, size, checksums[index])
		if err != nil {
			return err
		}
		if _, err := to.Write(data[:min(int64(len(data)), end-index*ChunkSize)]); err != nil {
			return err
		}
	}
	return nil
}
