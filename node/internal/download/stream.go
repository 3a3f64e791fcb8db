package download

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"time"

	"github.com/kuik-mesh/kuik-mesh/internal/loop"
	"github.com/kuik-mesh/kuik-mesh/internal/schedule"
	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/node/internal/spool"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
)

const (
	// maxAttempts bounds the copies that a reader tries without getting a byte.
	maxAttempts = 4
	// lastCopyTimeout is how long a reader waits for a stalled disk when there is no other source.
	lastCopyTimeout = 30 * time.Second
)

// reader reads one copy of an item: a stored blob or a download's spool.
type reader interface {
	Next(ctx context.Context, offset int64) ([]byte, error)
	Close()
}

// Stream is a range of one item, for one goroutine.
type Stream struct {
	engine *Engine
	ctx    context.Context
	want   Request
	count  func(metrics.Source, int)
	span   schedule.Range
	// offset is past pending.
	offset  int64
	pending []byte
	failure error

	copy     reader
	download *download // that copy reads, if any
	own      bool      // the download was started for this stream
	passOnly bool
	// skippedStored means that the item is stored, and the disk did not answer in time. waited means that it was waited for.
	skippedStored, waited bool

	// A stream of an entire item must not end well unless all that it sent is right. If it changes its copy, the
	// bytes that it sent unverified, from unverifiedFrom on, are compared with the new copy's by this hash.
	unverified     *maphash.Hash
	unverifiedFrom int64
	// left is the last download that supplied some of those bytes.
	left *download
}

// Open returns once the first bytes are at hand, so that a failure can still be
// reported as such. count, unless it is nil, is told of the bytes as they are handed out.
func (e *Engine) Open(ctx context.Context, want Request, offset, length int64, count func(metrics.Source, int)) (*Stream, error) {
	s := e.newStream(ctx, want, offset, length, count)
	var err error
	if want.Item.Size == 0 {
		// There is nothing to read, but the image is not complete without it.
		err = e.Ensure(ctx, want)
		if cannotStore(err) {
			err = nil
		}
	} else if length > 0 {
		err = s.advance()
	}
	if err != nil {
		_ = s.Close()
		return nil, err
	}
	return s, nil
}

func (e *Engine) newStream(ctx context.Context, want Request, offset, length int64, count func(metrics.Source, int)) *Stream {
	return &Stream{engine: e, ctx: ctx, want: want, count: count, span: schedule.Range{Start: offset, End: offset + length}, offset: offset}
}

// cannotStore reports whether an item can only be passed through.
func cannotStore(err error) bool {
	return errors.Is(err, store.ErrNoRoom) || errors.Is(err, store.ErrDisk) || errors.Is(err, store.ErrBusy) ||
		errors.Is(err, ErrTooManyDownloads) || errors.Is(err, spool.ErrNotKept)
}

func (s *Stream) Read(p []byte) (int, error) {
	if len(s.pending) == 0 {
		if err := s.advance(); err != nil {
			return 0, err
		}
	}
	n := copy(p, s.pending)
	s.pending = s.pending[n:]
	return n, nil
}

// WriteTo spares io.Copy a buffer and a copy.
func (s *Stream) WriteTo(w io.Writer) (total int64, err error) {
	for len(s.pending) > 0 || s.offset < s.span.End {
		if len(s.pending) == 0 {
			if err := s.advance(); err != nil {
				return total, err
			}
		}
		n, err := w.Write(s.pending)
		total += int64(n)
		s.pending = s.pending[n:]
		if err != nil {
			return total, err
		}
	}
	return total, nil
}

// Close leaves a download running if it is being stored.
func (s *Stream) Close() error {
	if s.copy != nil {
		s.copy.Close()
	}
	s.copy = nil
	s.download = nil
	return nil
}

func (s *Stream) entire() bool { return s.span.Len() == s.want.Item.Size }

// advance fills pending, from another copy if this one fails.
func (s *Stream) advance() error {
	if s.offset >= s.span.End {
		return io.EOF
	}
	for attempt := 1; s.failure == nil; attempt++ {
		data, err := s.next()
		if err == nil {
			s.take(data[:min(int64(len(data)), s.span.End-s.offset)])
			return nil
		}
		s.skippedStored = s.skippedStored || s.download == nil && errors.Is(err, store.ErrDisk)
		retry := s.mayRetry(err) && attempt < maxAttempts
		_ = s.Close()
		if !retry && !s.returnToStored() {
			s.failure = err
		}
	}
	return s.failure
}

func (s *Stream) next() ([]byte, error) {
	if s.copy == nil {
		if err := s.openCopy(); err != nil {
			return nil, err
		}
	}
	return s.copy.Next(s.ctx, s.offset)
}

func (s *Stream) take(data []byte) {
	source := metrics.Local
	if s.download != nil {
		source = s.download.origins.of(s.offset)
		s.left = s.download
	}
	if s.download != nil && s.unverified == nil && s.entire() {
		s.unverified = &maphash.Hash{}
		s.unverifiedFrom = s.offset
	}
	if s.unverified != nil {
		_, _ = s.unverified.Write(data) // hashes never fail
	}
	if s.count != nil {
		s.count(source, len(data))
	}
	s.pending = data
	s.offset += int64(len(data))
}

func (s *Stream) mayRetry(err error) bool {
	untouched := s.offset == s.span.Start
	switch {
	case s.ctx.Err() != nil || errors.Is(err, ErrStopped):
		return false
	case blamesMirror(err):
		return untouched
	case s.download != nil && s.download.private:
		return false
	case errors.Is(err, store.ErrMismatch):
		// Bytes that have been sent cannot be recalled, and the runtime must not take them for good.
		return untouched && s.download != nil && (!s.own || s.download.origins.includePeers())
	case cannotStore(err):
		s.passOnly = true
		return true
	case errors.Is(err, store.ErrDamaged):
		s.passOnly = s.download != nil // it would give us the same chunk again
		return true
	default:
		// Another caller's credential may have failed where ours will not.
		return !s.own
	}
}

// returnToStored waits, once, for a stalled disk that has the only copy in reach. It reports whether to try again.
func (s *Stream) returnToStored() bool {
	if !s.skippedStored || s.waited {
		return false
	}
	s.waited = true
	s.passOnly = false
	ctx, cancel := context.WithTimeout(s.ctx, lastCopyTimeout)
	defer cancel()
	for s.engine.cfg.Store.Stalled() && ctx.Err() == nil {
		loop.Sleep(ctx, diskTimeout/10)
	}
	return ctx.Err() == nil
}

// openCopy takes the stored blob, else the shared download, else a download of its own.
func (s *Stream) openCopy() error {
	// Only a download of the entire item can be verified, so an entire stream reads each copy from its first byte.
	options := spool.Options{Range: schedule.Range{Start: s.offset, End: s.span.End}, Local: true, Background: s.want.Background, OutOfOrder: true}
	if s.entire() {
		options.Range.Start = 0
	}
	var err error
	if !s.passOnly {
		err = s.openShared(options)
	}
	if err == nil && s.copy == nil {
		var through *spool.Reader
		s.download, through, err = s.engine.passThrough(s.want, options)
		if err == nil {
			s.copy = through
		}
	}
	if err != nil {
		return err
	}
	return s.compareSentBytes()
}

// openShared sets no copy if there is none that this stream may use.
func (s *Stream) openShared(options spool.Options) error {
	stored, err := s.engine.cfg.Store.Open(s.want.Item.Digest)
	if err == nil {
		s.use(stored, transfer.About{Size: stored.Size(), Label: stored.Label(), Complete: true})
		return nil
	}
	s.skippedStored = s.skippedStored || errors.Is(err, store.ErrDisk)
	d, follower, own, err := s.engine.join(s.want, &options)
	s.own = own
	if err != nil {
		return err
	}
	s.download = d
	s.use(follower, transfer.About{Size: d.want.Item.Size, Label: labelOf(d.want).String()})
	return nil
}

func (s *Stream) use(r reader, about transfer.About) {
	var err error
	s.want, err = s.engine.vet(s.ctx, s.want, about)
	if err != nil {
		r.Close()
		return
	}
	s.copy = r
}

// compareSentBytes checks that a new copy begins with the bytes that were sent unverified from the last.
func (s *Stream) compareSentBytes() error {
	if s.unverified == nil {
		return nil
	}
	var again maphash.Hash
	again.SetSeed(s.unverified.Seed())
	for offset := s.unverifiedFrom; offset < s.offset; {
		data, err := s.copy.Next(s.ctx, offset)
		if err != nil {
			return err
		}
		data = data[:min(int64(len(data)), s.offset-offset)]
		_, _ = again.Write(data) // hashes never fail
		offset += int64(len(data))
	}
	if again.Sum64() == s.unverified.Sum64() {
		return nil
	}
	err := fmt.Errorf("%w %s", store.ErrMismatch, s.want.Item.Digest)
	if s.left.ended() {
		return s.left.blame(err)
	}
	return err
}
