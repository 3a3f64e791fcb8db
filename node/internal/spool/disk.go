package spool

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// Resume adopts the chunks that an earlier download has left in file. Call it before the first Write.
// Readers get nothing until Disclose, because the chunks may have been fetched for another repository.
func (s *Spool) Resume(file File, left schedule.Set) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.file = file
	s.have = slices.Clone(left)
	s.onDisk = slices.Clone(left)
	s.withheld = len(left) > 0
}

// Disclose lets readers have the resumed chunks.
func (s *Spool) Disclose() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.withheld {
		s.withheld = false
		s.announce()
	}
}

// Save writes the chunks to file as they arrive. It returns nil once all are there, and the cause if the spool relays.
func (s *Spool) Save(ctx context.Context, file File) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.file = file
	for s.relayCause == nil && s.onDisk.EndOfRun(0) < s.size {
		index, found := s.firstUnsaved()
		if !found {
			if err := s.await(ctx, &s.arrived, nil); err != nil {
				return err
			}
			continue
		}
		if err := s.save(index); err != nil {
			s.relay(err)
		}
	}
	return s.relayCause
}

func (s *Spool) firstUnsaved() (first int64, found bool) {
	for index := range s.chunks {
		if (!found || index < first) && !s.stored(index) && s.complete(index) {
			first, found = index, true
		}
	}
	return first, found
}

func (s *Spool) save(index int64) error {
	file := s.file
	err := s.use(index, func(data []byte) error { return file.WriteChunk(index, data) })
	if err == nil && s.relayCause == nil {
		s.onDisk.Add(s.rangeOf(index))
		s.diskDelay = max(0, s.diskDelay-MaxChunkTime)
	}
	return err
}

// Relay stops the storing of the blob. The chunks that are on the disk stay readable.
func (s *Spool) Relay(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.relay(cause)
}

func (s *Spool) relay(cause error) {
	if s.relayCause != nil {
		return
	}
	s.relayCause = cause
	// A chunk whose write hangs would never be droppable, so the writer is left with that buffer.
	for index, c := range s.chunks {
		if c.pins > 0 {
			s.chunks[index] = &chunk{data: slices.Clone(c.data)[:len(c.data)], shared: c.shared}
		}
	}
	s.announce()
	s.room.fire()
	s.noteChange()
}

// ChargeDisk counts a delay that the disk has caused before the first Write.
func (s *Spool) ChargeDisk(delay time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.chargeDisk(delay)
}

// chargeDisk gives up on a disk that has held up a pull for too long. Background work can wait for any disk.
func (s *Spool) chargeDisk(delay time.Duration) {
	for r := range s.readers {
		if !r.options.Background {
			s.diskDelay += delay
			break
		}
	}
	if s.diskDelay > maxDiskDelay {
		s.relay(ErrSlowDisk)
	}
}

// Verify hashes the blob as its chunks arrive. If the digest is right, readers can have the last bytes.
// Otherwise the error wraps store.ErrMismatch, and the owner calls Fail.
func (s *Spool) Verify(ctx context.Context) error {
	hash := s.digest.Algorithm().Hash()
	write := func(data []byte) error {
		_, err := hash.Write(data)
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.hashed < s.size {
		index := s.hashed / chunkSize
		var err error
		switch {
		case !s.complete(index):
			err = s.await(ctx, &s.arrived, nil)
		case s.chunks[index] != nil:
			err = s.use(index, write)
			s.hashed = s.rangeOf(index).End
		default:
			err = s.useStored(ctx, index, write)
			s.hashed = s.rangeOf(index).End
		}
		if err != nil {
			return err
		}
	}
	if got := digest.NewDigest(s.digest.Algorithm(), hash); got != s.digest {
		return fmt.Errorf("%w: asked for %s and got %s", store.ErrMismatch, s.digest, got)
	}
	s.verified = true
	s.announce()
	return nil
}

// useStored is use for a chunk that is only on the disk.
func (s *Spool) useStored(ctx context.Context, index int64, work func([]byte) error) error {
	file := s.file
	s.mu.Unlock()
	defer s.mu.Lock()
	into := s.memory.take(s.size)
	defer s.memory.put(into)
	data, err := file.ReadChunk(index, into)
	if err != nil {
		return err
	}
	if err := work(data); err != nil {
		return err
	}
	return context.Cause(ctx)
}
