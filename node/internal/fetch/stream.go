package fetch

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/internal/metrics"
	"github.com/kuik-mesh/kuik-mesh/oci/store"
	"github.com/kuik-mesh/kuik-mesh/p2p/transfer"
)

const (
	// maxAttempts bounds the copies that a reader tries without getting a byte.
	maxAttempts = 4
	// farAhead is how far past a download a range may start and still wait for it.
	farAhead = 16 << 20
)

// piecewise is one copy of an item.
type piecewise interface {
	Next(ctx context.Context, offset int64) ([]byte, error)
	Close()
}

// Stream is a range of one item, for one goroutine.
type Stream struct {
	*Fetcher
	ctx         context.Context
	want        Request
	count       func(metrics.Source, int)
	start       int64
	offset, end int64 // offset is past pending
	pending     []byte

	copy     piecewise
	download *download // that copy follows, if any
	own      bool
	passOnly bool

	// verifier is set once a whole item has changed its copy midway, since no copy then vouches for all that was sent.
	verifier digest.Verifier
	// left are the finished feeds that have supplied some of it.
	left []*feed
}

// Open returns once the first bytes are at hand, so that a failure can still be
// reported as such. count, unless it is nil, is told of the bytes as they are handed out.
func (f *Fetcher) Open(ctx context.Context, want Request, offset, length int64, count func(metrics.Source, int)) (*Stream, error) {
	s := &Stream{Fetcher: f, ctx: ctx, want: want, count: count, start: offset, offset: offset, end: offset + length}
	var err error
	if want.Item.Size == 0 {
		// There is nothing to read, but the image is not complete without it.
		if err = f.Ensure(ctx, want); cannotStore(err) {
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

// cannotStore reports whether an item can only be passed through.
func cannotStore(err error) bool {
	return errors.Is(err, store.ErrNoRoom) || errors.Is(err, store.ErrDisk) || errors.Is(err, ErrTooManyDownloads)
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
	for len(s.pending) > 0 || s.offset < s.end {
		if len(s.pending) == 0 {
			if err := s.advance(); err != nil {
				return total, err
			}
		}
		n, err := w.Write(s.pending)
		if total, s.pending = total+int64(n), s.pending[n:]; err != nil {
			return total, err
		}
	}
	return total, nil
}

// Close leaves a download running.
func (s *Stream) Close() error {
	if s.copy != nil {
		s.copy.Close()
	}
	s.copy, s.download = nil, nil
	return nil
}

// advance fills pending, from another copy if this one fails.
func (s *Stream) advance() error {
	if s.offset >= s.end {
		return io.EOF
	}
	for attempt := 1; ; attempt++ {
		var data []byte
		err := s.acquire()
		if err == nil {
			data, err = s.copy.Next(s.ctx, s.offset)
		}
		if err == nil {
			data = data[:min(int64(len(data)), s.end-s.offset)]
			if err := s.verify(data); err != nil {
				return err
			}
			s.pending = data
			if s.count != nil {
				s.count(s.source(), len(s.pending))
			}
			s.offset += int64(len(s.pending))
			return nil
		}
		if err = s.explain(err); !s.mayRetry(err) || attempt >= maxAttempts {
			return err
		}
		if replayErr := s.beginVerifying(); replayErr != nil {
			return fmt.Errorf("%w, and what was sent cannot be verified: %w", err, replayErr)
		}
		_ = s.Close()
	}
}

// beginVerifying hashes what has been sent of a whole item, from the copy that is about to be left.
func (s *Stream) beginVerifying() error {
	if s.start > 0 || s.end < s.want.Item.Size || s.offset == 0 {
		return nil
	}
	if d := s.download; d != nil {
		select {
		case <-d.done:
			s.left = append(s.left, d.feed)
		default:
		}
	}
	if s.verifier != nil {
		return nil
	}
	reader, stored := s.copy.(store.Reader)
	if !stored {
		return errors.New("it was not kept")
	}
	s.verifier = s.want.Item.Digest.Verifier()
	return store.Replay(reader, s.verifier, s.offset)
}

// verify refuses the last bytes of an item that has changed its copy, if the digest is wrong.
func (s *Stream) verify(data []byte) error {
	if s.verifier == nil {
		return nil
	}
	_, _ = s.verifier.Write(data) // hashes never fail
	if s.offset+int64(len(data)) < s.end || s.verifier.Verified() {
		return nil
	}
	err := fmt.Errorf("%w %s", store.ErrMismatch, s.want.Item.Digest)
	if through, passing := s.copy.(*passage); passing {
		s.left = append(s.left, through.feed)
	}
	for _, fd := range s.left {
		err = fd.blame(err)
	}
	return err
}

func (s *Stream) source() metrics.Source {
	if through, passing := s.copy.(*passage); passing {
		return through.feed.kind()
	}
	if s.download == nil || s.offset < s.download.resumed {
		return metrics.Local
	}
	return s.download.feed.kind()
}

// explain replaces a follower's bare failure with the download's own.
func (s *Stream) explain(err error) error {
	if s.download != nil && (errors.Is(err, store.ErrAborted) || errors.Is(err, store.ErrMismatch)) {
		select {
		case <-s.download.done:
			if s.download.err != nil {
				return s.download.err
			}
		case <-s.ctx.Done():
		}
	}
	return err
}

func (s *Stream) mayRetry(err error) bool {
	_, passing := s.copy.(*passage)
	switch {
	case s.ctx.Err() != nil || errors.Is(err, ErrStopped):
		return false
	case blamesMirror(err):
		return s.offset == s.start
	case passing:
		return false
	case errors.Is(err, store.ErrMismatch):
		// Bytes that have been sent cannot be recalled, and the runtime must not take them for good.
		return s.offset == s.start && s.download != nil && (!s.own || len(s.download.feed.parents) > 0)
	case cannotStore(err) || errors.Is(err, store.ErrBusy):
		s.passOnly = true
		return true
	case errors.Is(err, store.ErrDamaged):
		s.passOnly = s.download != nil // it would give us the same chunk again
		return true
	default:
		// Another caller's credential may have failed where ours will not.
		return !s.own || errors.Is(err, store.ErrAborted)
	}
}

func (s *Stream) acquire() error {
	if s.copy != nil {
		return nil
	}
	if stored, err := s.Store.Open(s.want.Item.Digest); err == nil {
		if s.use(stored, true) {
			return nil
		}
	} else if !s.passOnly {
		if err := s.follow(); err != nil || s.copy != nil {
			return err
		}
	}
	s.copy, s.download = s.pass(s.ctx, s.want, s.offset), nil
	return nil
}

// follow joins the download. It sets no copy if that is of no use to this reader.
func (s *Stream) follow() (err error) {
	if s.download, s.own, err = s.join(s.ctx, s.want); err != nil {
		return err
	}
	d := s.download
	if d.writer == nil {
		return d.err
	}
	if s.offset > d.writer.Offset()+farAhead {
		return nil
	}
	reader, err := d.writer.Follow()
	if err != nil {
		return err
	}
	if !s.use(reader, false) {
		return nil
	}
	return d.flowing(s.ctx)
}

func (s *Stream) use(reader store.Reader, complete bool) bool {
	var err error
	if s.want, err = s.vet(s.ctx, s.want, transfer.About{Size: reader.Size(), Label: reader.Label(), Complete: complete}); err != nil {
		reader.Close()
		return false
	}
	s.copy = reader
	return true
}
