package store

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/disk"
)

const (
	maxBlobSize = 1 << 40
	// writeBackBytes is how much is written before the kernel is asked to send it to the disk, so that Commit has little left to sync.
	writeBackBytes = 16 << 20
)

// Sparse receives the chunks of one blob in any order. One goroutine writes and ends it; any may call ReadChunk.
// Its methods wait for the disk, however long that takes.
type Sparse struct {
	store       *Store
	name        string
	reserved    *partial
	digest      digest.Digest
	size        int64
	label       string
	file        *os.File
	sumsFile    *os.File
	sumsStart   int64 // the offset of the first checksum in sumsFile
	resumed     []int64
	releaseHold func()
	ended       bool
	dirty       int64 // the bytes written since write-back was last started
	writingBack atomic.Bool

	mu      sync.Mutex
	sums    []uint32
	written []bool
}

// CreateSparse starts a blob, or resumes what an earlier writer of the same scope has written of it. It reads no content.
// label is stored with the blob. The error wraps ErrNoRoom if Used would exceed limit. The digest is held until Close.
func (s *Store) CreateSparse(scope string, d digest.Digest, size int64, label string, limit int64) (*Sparse, error) {
	if err := d.Validate(); err != nil {
		return nil, fmt.Errorf("digest %q: %w", d, err)
	}
	if size < 0 || size > maxBlobSize || len(label) > maxLabelSize {
		return nil, fmt.Errorf("%w for a blob of %d bytes", ErrNoRoom, size)
	}
	name := partialName(scope, d)
	reserved, err := s.reserve(name, size, limit)
	if err != nil {
		return nil, err
	}
	p := &Sparse{
		store: s, name: name, reserved: reserved, digest: d, size: size, label: label, releaseHold: sync.OnceFunc(s.Hold(d)),
		sums: make([]uint32, chunkCount(size)), written: make([]bool, chunkCount(size)),
	}
	s.vacate(s.partialPath(name))
	if err := s.disk.Do(disk.Write, p.resume); err != nil {
		p.Discard()
		p.Close()
		return nil, fmt.Errorf("%w: %w", ErrDisk, err)
	}
	return p, nil
}

// resume opens the files, and keeps the chunks that have a checksum and lie within the content file.
func (p *Sparse) resume() error {
	path := p.store.partialPath(p.name)
	if err := p.openFiles(path); err != nil {
		// A directory may have been deleted, or something else may be at a file's path.
		_ = os.RemoveAll(path) // the second openFiles reports what is still wrong
		_ = os.RemoveAll(path + sumsSuffix)
		if err := p.store.makeDirectories(); err != nil {
			return err
		}
		if err := p.openFiles(path); err != nil {
			return err
		}
	}
	info, err := p.file.Stat()
	if err != nil {
		return err
	}
	old, _ := readSums(path, p.digest, p.size) // none, if they are unreadable
	// The last chunk is left out, so that a resumed blob is never complete before a source has been asked for it.
	usable := min(int64(len(old.chunks)), info.Size()/ChunkSize, chunkCount(p.size)-1)
	var end int64
	for index := range usable {
		if old.chunks[index] != noChecksum {
			p.record(index, old.chunks[index])
			p.resumed = append(p.resumed, index)
			end = index + 1
		}
	}
	if err := p.file.Truncate(end * ChunkSize); err != nil {
		return err
	}
	encoded := sums{size: p.size, label: p.label, chunks: p.sums[:end]}.encode(p.digest)
	p.sumsStart = int64(len(encoded)) - 4*end
	if _, err := p.sumsFile.WriteAt(encoded, 0); err != nil {
		return err
	}
	return p.sumsFile.Truncate(int64(len(encoded)))
}

func (p *Sparse) openFiles(path string) error {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	sumsFile, err := os.OpenFile(path+sumsSuffix, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		_ = file.Close() // nothing was written
		return err
	}
	p.file, p.sumsFile = file, sumsFile
	return nil
}

// Chunks returns the indexes of the chunks that an earlier writer left, in ascending order, and never that of the blob's
// last chunk. A crash may have damaged some of them, which ReadChunk reports.
func (p *Sparse) Chunks() []int64 { return slices.Clone(p.resumed) }

// WriteChunk writes or replaces one whole chunk. A fault of the disk wraps ErrDisk.
func (p *Sparse) WriteChunk(index int64, data []byte) error {
	if p.ended {
		return ErrAborted
	}
	if index < 0 || index >= chunkCount(p.size) || int64(len(data)) != chunkLength(index, p.size) {
		return fmt.Errorf("%d bytes are not chunk %d of a blob of %d bytes", len(data), index, p.size)
	}
	sum := checksum(data)
	if err := p.store.disk.Do(disk.Write, func() error { return p.write(index, data, sum) }); err != nil {
		return fmt.Errorf("%w: %w", ErrDisk, err)
	}
	p.record(index, sum)
	p.dirty += int64(len(data))
	if p.dirty >= writeBackBytes && !p.writingBack.Load() {
		p.dirty = 0
		p.writingBack.Store(true)
		// The call blocks while the disk's queue is full, and the page cache can take more chunks meanwhile.
		go func() {
			defer p.writingBack.Store(false)
			startWriteBack(p.file)
		}()
	}
	return nil
}

func (p *Sparse) write(index int64, data []byte, sum uint32) error {
	if _, err := p.file.WriteAt(data, index*ChunkSize); err != nil {
		return err
	}
	_, err := p.sumsFile.WriteAt(binary.BigEndian.AppendUint32(nil, sum), p.sumsStart+4*index)
	return err
}

func (p *Sparse) record(index int64, sum uint32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.written[index] {
		p.reserved.onDisk.Add(chunkLength(index, p.size))
	}
	p.written[index] = true
	p.sums[index] = sum
}

// ReadChunk returns one chunk, in into if that has the capacity. It works until Close, also after the Sparse has ended.
// The error wraps ErrDamaged if the chunk was never written, fails its checksum, or is replaced during the call,
// and ErrDisk if the disk does not answer.
func (p *Sparse) ReadChunk(index int64, into []byte) ([]byte, error) {
	want, written := p.sumOf(index)
	if !written {
		return nil, fmt.Errorf("%s: %w: chunk %d was not written", p.digest, ErrDamaged, index)
	}
	// A read that is given up on may still write to its buffer, so it does not get the caller's.
	buffer := p.store.takeChunk()
	read := func() ([]byte, error) { return readCheckedChunk(p.file, buffer[:], index, p.size, want) }
	data, err := disk.TryRead(p.store.disk, read, func([]byte) {})
	if errors.Is(err, disk.ErrStalled) {
		return nil, fmt.Errorf("%s: %w: %w", p.digest, ErrDisk, err)
	}
	defer p.store.chunks.Put(buffer)
	if err != nil {
		// The same checksum fails again when the committed blob is next read, and that removes the blob.
		return nil, fmt.Errorf("%s: %w: %w", p.digest, ErrDamaged, err)
	}
	return append(into[:0], data...), nil
}

func (p *Sparse) sumOf(index int64) (sum uint32, written bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if index < 0 || index >= int64(len(p.sums)) {
		return 0, false
	}
	return p.sums[index], p.written[index]
}

// Suspend ends the writing, and keeps the chunks for a later resume. It does nothing once the Sparse has ended.
func (p *Sparse) Suspend() { p.end(p.reserved.onDisk.Load()) }

// Discard ends the writing, and keeps nothing. It does nothing once the Sparse has ended.
func (p *Sparse) Discard() { p.end(0) }

func (p *Sparse) end(kept int64) {
	if p.ended {
		return
	}
	p.ended = true
	_ = p.sumsFile.Close() // its content is checked before it is trusted
	unlink := p.store.suspend(p.name, kept)
	unlink()
}

// Close releases the file and the hold on the digest. It suspends a Sparse that has not ended.
func (p *Sparse) Close() {
	p.Suspend()
	p.releaseHold()
	_ = p.file.Close() // Commit has synced it, and otherwise its content is checked before use
}
