package spool

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// sharedChunks bounds the memory of all spools together, apart from what each needs to make progress at all.
	sharedChunks = 24 << 20 / chunkSize
	// minChunks lets one chunk fill while another is read or written.
	minChunks = 2
	// cachedChunks are kept of a blob that is being stored, which spares the readers that keep up a read from the disk.
	cachedChunks = 8
	// storingChunks may wait to be written.
	storingChunks = 16
	// relayChunks is the window of a relay, and so how far its readers may be apart.
	relayChunks       = 8 << 20 / chunkSize
	passThroughChunks = 4

	// A disk may hold up a pull for maxDiskDelay, beyond the time that writing at minDiskRate takes.
	maxDiskDelay = 1500 * time.Millisecond
	minDiskRate  = 8 << 20
	// MaxChunkTime is how long a usable disk takes for a chunk.
	MaxChunkTime = chunkSize * time.Second / minDiskRate
	// A reader may hold up a relay's other readers for maxReaderDelay, and for 1/readerDelayPart of the time that it has been reading.
	maxReaderDelay  = time.Second
	readerDelayPart = 10
	// A runtime that has read nothing for this long has stopped, as it does when the node's disk freezes.
	stoppedAfter = 1500 * time.Millisecond
	// A relay's reader waits for at most this many times the bytes that it wants.
	maxWaitFactor = 8
	// recheckInterval is how often a blocked writer compares those delays with their limits.
	recheckInterval = 100 * time.Millisecond
)

type buffer [chunkSize]byte

// Memory is the memory that a peer's spools share.
type Memory struct {
	shared  *semaphore.Weighted
	buffers sync.Pool
}

// NewMemory returns a Memory of which nothing is in use.
func NewMemory() *Memory {
	return &Memory{shared: semaphore.NewWeighted(sharedChunks), buffers: sync.Pool{New: func() any { return new(buffer) }}}
}

// take returns a buffer for one chunk of a blob. Small blobs get small buffers, as a peer may download hundreds at once.
func (m *Memory) take(blobSize int64) []byte {
	if blobSize < chunkSize {
		return make([]byte, blobSize)
	}
	b, _ := m.buffers.Get().(*buffer)
	return b[:]
}

func (m *Memory) put(data []byte) {
	if len(data) == chunkSize {
		m.buffers.Put((*buffer)(data))
	}
}

type chunk struct {
	data []byte
	// shared means that it counts against Memory.shared.
	shared bool
	// pins counts the goroutines that use data without the lock.
	pins int
}

func (s *Spool) free(index int64) {
	c := s.chunks[index]
	delete(s.chunks, index)
	if c.shared {
		s.memory.shared.Release(1)
	}
	if c.pins == 0 { // a write to a frozen disk can outlast the spool
		s.memory.put(c.data)
	}
}

// use calls work with a complete chunk's bytes and without the lock.
func (s *Spool) use(index int64, work func([]byte) error) error {
	c := s.chunks[index]
	c.pins++
	s.mu.Unlock()
	err := work(c.data[:s.rangeOf(index).Len()])
	s.mu.Lock()
	c.pins--
	s.room.fire()
	return err
}

// addChunk finds memory for a chunk, or waits a little for some. The caller checks whether the chunk is there afterwards.
func (s *Spool) addChunk(ctx context.Context, index int64) error {
	keep, limit := cachedChunks, storingChunks
	if s.passThrough {
		keep, limit = passThroughChunks, passThroughChunks
	} else if s.relayCause != nil || s.file == nil {
		keep, limit = relayChunks, relayChunks
	}
	oldest, found := s.oldestChunk()
	droppable := found && s.droppable(oldest)
	switch {
	case len(s.chunks) < minChunks:
		s.chunks[index] = &chunk{data: s.memory.take(s.size)}
	case (len(s.chunks) < keep || !droppable) && len(s.chunks) < limit && s.memory.shared.TryAcquire(1):
		s.chunks[index] = &chunk{data: s.memory.take(s.size), shared: true}
	case droppable:
		if !s.stored(oldest) {
			s.oldest = s.rangeOf(oldest).End
		}
		s.chunks[index] = s.chunks[oldest]
		delete(s.chunks, oldest)
	case !found: // waiting would not free any
		s.chunks[index] = &chunk{data: s.memory.take(s.size)}
	default:
		return s.awaitRoom(ctx, oldest)
	}
	return nil
}

// oldestChunk returns the chunk to drop next: the first that is on the disk, or else the first that is only waiting to be written or read.
func (s *Spool) oldestChunk() (oldest int64, found bool) {
	oldestIsFree := false
	for index, c := range s.chunks {
		free := s.stored(index) && c.pins == 0
		ahead := s.relayCause != nil && s.rangeOf(index).End > s.offset()
		if !free && (ahead || !s.complete(index)) {
			continue
		}
		if !found || free && !oldestIsFree || free == oldestIsFree && index < oldest {
			oldest, oldestIsFree, found = index, free, true
		}
	}
	return oldest, found
}

func (s *Spool) droppable(index int64) bool {
	end := s.rangeOf(index).End
	switch {
	case s.chunks[index].pins > 0:
		return false
	case s.stored(index):
		return true
	case s.relayCause == nil || s.Verifiable() && s.hashed < end:
		return false
	}
	for r := range s.readers {
		if r.needs(end) {
			return false
		}
	}
	return true
}

// awaitRoom waits for a chunk to become droppable, and holds the wait against the disk or the readers that cause it.
func (s *Spool) awaitRoom(ctx context.Context, index int64) error {
	began := time.Now()
	timer := time.NewTimer(recheckInterval)
	defer timer.Stop()
	if err := s.await(ctx, &s.room, timer.C); err != nil {
		return err
	}
	if s.chargedUntil.After(began) {
		began = s.chargedUntil
	}
	s.chargedUntil = time.Now()
	waited := s.chargedUntil.Sub(began)
	if s.relayCause == nil {
		s.chargeDisk(waited)
	} else {
		s.chargeReaders(s.rangeOf(index).End, waited)
	}
	return nil
}

// chargeReaders drops the readers that have held up the others for too long. A peer's reader does not cost a runtime
// its own unless that has stopped: where all runtimes are equally slow, each peer would otherwise fetch a copy.
func (s *Spool) chargeReaders(end int64, waited time.Duration) {
	var anyHeldUp, localHeldUp bool
	for r := range s.readers {
		if !r.needs(end) && !r.dropped {
			anyHeldUp = true
			localHeldUp = localHeldUp || r.options.Local
		}
	}
	for r := range s.readers {
		switch {
		case !r.needs(end) || !anyHeldUp:
		case time.Since(r.readAt) > stoppedAfter:
			r.dropped = true
		case localHeldUp || !r.options.Local:
			r.delay += waited
			r.dropped = r.delay > maxReaderDelay+time.Since(r.began)/readerDelayPart
		}
	}
}
