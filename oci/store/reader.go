package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
)

// Reader returns checked bytes of one blob. It is not safe for concurrent use.
type Reader interface {
	// Size is the size of the complete blob.
	Size() int64
	// Label is the label given to Create, or "" if it was lost to damage.
	Label() string
	// Next returns the bytes from offset up to at most the end of their chunk,
	// valid until the next call, or io.EOF at the end. On an unfinished blob it waits for them.
	Next(ctx context.Context, offset int64) ([]byte, error)
	Close()
}

type blobReader struct {
	store  *Store
	digest digest.Digest
	entry  entry
	file   *os.File
	sums   sums
	buffer *chunk
}

// Open returns a reader of a complete blob, which cannot be removed until the reader is closed. The error wraps
// ErrDamaged if the blob's files are damaged. Open and the reader's Next fail with ErrDisk if the disk
// takes over a second, or less if another read is already stuck. The blob then stays, and the call may be repeated.
func (s *Store) Open(d digest.Digest) (Reader, error) {
	r, err := s.open(d)
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (s *Store) open(d digest.Digest) (*blobReader, error) {
	s.mu.Lock()
	e, ok := s.blobs[d]
	if ok {
		s.readers[d]++
	}
	s.mu.Unlock()
	if !ok {
		return nil, errNotFound
	}
	r, err := disk.TryRead(s.disk, func() (*blobReader, error) { return s.openFiles(d, e) }, (*blobReader).closeFile)
	if err != nil {
		s.doneReading(d)
		// Other errors, such as running out of file descriptors, do not show that the blob is damaged.
		if isNotExist(err) || errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EIO) || errors.Is(err, disk.ErrStalled) {
			return nil, s.readFailed(d, e, err)
		}
		return nil, err
	}
	if !r.sums.complete {
		if err := r.rebuildSums(); err != nil {
			r.Close()
			return nil, s.readFailed(d, e, err)
		}
	}
	return r, nil
}

func (s *Store) openFiles(d digest.Digest, e entry) (*blobReader, error) {
	file, err := os.Open(s.path(d))
	if err != nil {
		return nil, err
	}
	r := &blobReader{store: s, digest: d, entry: e, file: file}
	r.sums, _ = readSums(s.path(d), d, e.size) // incomplete, if they are unreadable
	return r, nil
}

// readFailed removes the blob as damaged, unless the disk was only too slow.
func (s *Store) readFailed(d digest.Digest, e entry, cause error) error {
	if errors.Is(cause, disk.ErrStalled) {
		return fmt.Errorf("%s: %w: %w", d, ErrDisk, cause)
	}
	return s.drop(d, e, cause)
}

func isNotExist(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func (s *Store) doneReading(d digest.Digest) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readers[d]--
	if s.readers[d] == 0 {
		delete(s.readers, d)
	}
}

// rebuildSums recomputes lost checksums, and verifies the content against its digest while it does so.
func (r *blobReader) rebuildSums() error {
	r.sums = sums{size: r.entry.size, label: r.sums.label, complete: true}
	verifier := r.digest.Verifier()
	for index := range chunkCount(r.entry.size) {
		data, err := r.tryRead(func(into []byte) ([]byte, error) { return readChunk(r.file, into, index, r.entry.size) })
		if err != nil {
			return err
		}
		_, _ = verifier.Write(data) // hashes never fail
		r.sums.chunks = append(r.sums.chunks, checksum(data))
	}
	if !verifier.Verified() {
		return ErrMismatch
	}
	r.saveSums()
	return nil
}

// saveSums may fail or be skipped, and the checksums are then rebuilt again next time.
func (r *blobReader) saveSums() {
	s := r.store
	if s.Stalled() {
		return
	}
	encoded := r.sums.encode(r.digest)
	s.disk.Await(func() {
		_ = s.disk.Do(disk.Write, func() error { return os.WriteFile(s.path(r.digest)+sumsSuffix, encoded, 0o600) })
	})
}

// tryRead lends the reader's buffer to read, and gives up on a stalled disk.
func (r *blobReader) tryRead(read func(into []byte) ([]byte, error)) ([]byte, error) {
	if r.buffer == nil {
		r.buffer = r.store.takeChunk()
	}
	into := r.buffer[:]
	data, err := disk.TryRead(r.store.disk, func() ([]byte, error) { return read(into) }, func([]byte) {})
	if errors.Is(err, disk.ErrStalled) {
		r.buffer = nil // the abandoned read may still write to it
	}
	return data, err
}

func (s *Store) takeChunk() *chunk {
	buffer, _ := s.chunks.Get().(*chunk)
	return buffer
}

func readChunk(file *os.File, into []byte, index, size int64) ([]byte, error) {
	data := into[:chunkLength(index, size)]
	if _, err := file.ReadAt(data, index*ChunkSize); err != nil {
		// The error is not wrapped, so that a short file's io.EOF is not mistaken for the end of the blob.
		return nil, fmt.Errorf("reading chunk %d: %s", index, err.Error())
	}
	return data, nil
}

func readCheckedChunk(file *os.File, into []byte, index, size int64, want uint32) ([]byte, error) {
	data, err := readChunk(file, into, index, size)
	if err == nil && checksum(data) != want {
		return nil, fmt.Errorf("chunk %d fails its checksum", index)
	}
	return data, err
}

func (r *blobReader) Size() int64   { return r.entry.size }
func (r *blobReader) Label() string { return r.sums.label }

func (r *blobReader) Next(_ context.Context, offset int64) ([]byte, error) {
	if offset >= r.entry.size {
		return nil, io.EOF
	}
	index := offset / ChunkSize
	want := r.sums.chunks[index]
	data, err := r.tryRead(func(into []byte) ([]byte, error) { return readCheckedChunk(r.file, into, index, r.entry.size, want) })
	if err != nil {
		return nil, r.store.readFailed(r.digest, r.entry, err)
	}
	return data[offset%ChunkSize:], nil
}

func (r *blobReader) closeFile() { _ = r.file.Close() } // read-only

func (r *blobReader) Close() {
	go r.closeFile() // it waits for the disk if the file has been deleted, and on some network file systems
	if r.buffer != nil {
		r.store.chunks.Put(r.buffer)
		r.buffer = nil
	}
	r.store.doneReading(r.digest)
}

// Scrub verifies a blob against its checksums and its digest, and removes it if it is damaged. pace is called before
// each chunk. The blob can still be removed during the scrub.
func (s *Store) Scrub(ctx context.Context, d digest.Digest, pace func(context.Context, int) error) error {
	r, err := s.open(d)
	if err != nil {
		return err
	}
	s.doneReading(d)
	defer func() {
		s.Hold(d) // Close releases one hold
		r.Close()
	}()
	verifier := d.Verifier()
	for offset := int64(0); offset < r.Size(); offset += ChunkSize {
		if err := pace(ctx, int(min(ChunkSize, r.Size()-offset))); err != nil {
			return err
		}
		data, err := r.Next(ctx, offset)
		if err != nil {
			return err
		}
		_, _ = verifier.Write(data) // hashes never fail
	}
	if !verifier.Verified() {
		return s.drop(d, r.entry, ErrMismatch)
	}
	return nil
}
