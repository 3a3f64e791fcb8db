package download

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/node/internal/spool"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
)

// diskTimeout is how long a pull waits for the disk before it begins, and before it is tried again.
const diskTimeout = time.Second

// saver does all of a download's work on the disk, on a goroutine of its own, because any of it may hang.
type saver struct {
	download *download
	// checked counts the chunks of an earlier download that have been read since awaitFile last looked.
	checked atomic.Int64
	// opened is closed when file and left are set, or when there will be no file.
	opened chan struct{}
	file   *store.Sparse
	left   schedule.Set
	// begun is closed when the download has begun, and verified when it may be committed.
	begun, verified chan struct{}
	// ended is closed once err is final.
	ended chan struct{}
	err   error
}

func (d *download) startSaver() *saver {
	s := &saver{
		download: d,
		opened:   make(chan struct{}), begun: make(chan struct{}), verified: make(chan struct{}), ended: make(chan struct{}),
	}
	d.engine.diskWorkers.Go(s.run)
	return s
}

func (s *saver) run() {
	d := s.download
	s.err = s.open()
	if s.err != nil {
		d.spool.Relay(s.err)
	}
	close(s.opened)
	if s.err == nil {
		<-s.begun
		s.err = s.save()
	}
	if errors.Is(s.err, store.ErrDisk) {
		d.engine.cfg.Quota.WriteFailed(s.err)
	}
	close(s.ended)
	if s.file != nil {
		select {
		case <-d.spool.Released():
		case <-d.engine.ctx.Done():
		}
		s.file.Close()
	}
}

// open asks the registry before other images make way for a blob that may not exist.
func (s *saver) open() error {
	d, e := s.download, s.download.engine
	if e.cfg.Store.Stalled() && e.cfg.Quota.DiskSlow() {
		return spool.ErrSlowDisk
	}
	want := d.want
	want.Exists = want.Item.Verified || want.Item.IsManifest()
	file, err := e.allocate(d.ctx, want)
	if errors.Is(err, store.ErrNoRoom) && !want.Exists && e.confirm(d.ctx, want) {
		want.Exists = true
		file, err = e.allocate(d.ctx, want)
	}
	if err != nil {
		return err
	}
	s.file = file
	s.checkLeftChunks()
	return nil
}

// checkLeftChunks finds the chunks of an earlier download that a crash has not damaged.
func (s *saver) checkLeftChunks() {
	var buffer []byte
	for _, index := range s.file.Chunks() {
		data, err := s.file.ReadChunk(index, buffer)
		if s.download.ctx.Err() != nil || isClosed(s.begun) {
			return
		}
		if err == nil {
			buffer = data
			s.left.Add(schedule.Range{Start: index * store.ChunkSize, End: (index + 1) * store.ChunkSize})
		}
		s.checked.Add(1)
	}
}

// awaitFile returns the bytes that an earlier download has left. A pull waits for them
// only while the disk reads them at a usable rate, and otherwise begins in memory.
func (s *saver) awaitFile() schedule.Set {
	d := s.download
	defer close(s.begun)
	select {
	case <-s.opened:
	case <-d.urgent:
	case <-d.ctx.Done():
	}
	for wait := s.timeout(); wait > 0; {
		select {
		case <-s.opened:
			if s.file != nil {
				d.spool.Resume(s.file, s.left)
			}
			return s.left
		case <-time.After(wait):
		case <-d.ctx.Done():
			return nil
		}
		earned := time.Duration(s.checked.Swap(0)) * spool.MaxChunkTime
		wait = min(earned, diskTimeout)
	}
	d.spool.ChargeDisk(diskTimeout)
	return nil
}

// timeout is short on a disk that is already known to be stalled.
func (s *saver) timeout() time.Duration {
	if s.download.engine.cfg.Store.Stalled() {
		return diskTimeout / 20
	}
	return diskTimeout
}

func (s *saver) save() error {
	d := s.download
	err := d.spool.Save(d.ctx, s.file)
	if err == nil {
		select {
		case <-s.verified:
		case <-d.ctx.Done():
		}
		if isClosed(s.verified) {
			return s.file.Commit(d.want.Item.Digest)
		}
		err = context.Cause(d.ctx)
	}
	if errors.Is(err, store.ErrDisk) || errors.Is(err, store.ErrMismatch) || errors.Is(err, store.ErrDamaged) {
		s.file.Discard()
	} else {
		s.file.Suspend()
	}
	return err
}

// commit allows the saver to make the blob visible, since its digest is right.
func (s *saver) commit() { close(s.verified) }

// awaitResult returns nil once the blob is stored. It does not wait for a disk that the spool has given up on.
func (s *saver) awaitResult() error {
	if cause := s.download.spool.State().RelayCause; cause != nil {
		s.awaitAbort()
		return cause
	}
	select {
	case <-s.ended:
		return s.err
	case <-s.download.engine.ctx.Done():
		return ErrStopped
	}
}

func (s *saver) awaitAbort() {
	select {
	case <-s.ended:
	case <-time.After(diskTimeout):
	}
}
