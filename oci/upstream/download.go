package upstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// maxResumes is how often in a row a download is reopened without gaining a byte.
const maxResumes = 4

// download joins stretches into one unbroken read.
type download struct {
	client  *Client
	ctx     context.Context
	cancel  context.CancelFunc
	request request
	want    wantedBlob

	evident bool      // the first stretch was
	senders []*mirror // that have delivered bytes; nil is the registry
	cut     []*mirror // that have broken off once

	current  *stretch // nil between two
	offset   int64
	attempts int   // since the last byte
	broke    error // why the last stretch ended
	failed   error // why the download has
}

func (d *download) name() string { return d.request.repo.String() + "@" + d.want.digest.String() }

// begin opens the first stretch.
func (d *download) begin() error {
	err := d.open()
	if errors.Is(err, errBrokeOff) {
		err = d.resume()
	}
	if err != nil {
		return err
	}
	d.evident, d.request.resuming = d.current.evident, true
	return nil
}

func (d *download) open() error {
	var span string
	if d.offset > 0 {
		span = fmt.Sprintf("bytes=%d-", d.offset)
	}
	next, err := ask(d.ctx, d.client, d.request, func(ctx context.Context, s source) (stretch, error) {
		got, err := s.getBlob(ctx, d.want, d.offset, span)
		// Headers cost a mirror nothing. Only a byte shows that it has the blob.
		if err == nil && s.mirror != nil && got.size != d.offset {
			if err := got.awaitFirstByte(); err != nil {
				got.close()
				return stretch{}, s.brokeOff(err)
			}
		}
		return got, err
	})
	if err == nil {
		d.current, d.want.size = &next, max(d.want.size, next.size)
	}
	return err
}

func (d *download) Read(p []byte) (int, error) {
	for len(p) > 0 && d.failed == nil {
		if d.current == nil {
			d.failed = d.resume()
			continue
		}
		n, err := d.readCurrent(p)
		if d.offset += int64(n); n > 0 {
			d.attempts = 0
			if !slices.Contains(d.senders, d.current.from.mirror) {
				d.senders = append(d.senders, d.current.from.mirror)
			}
		}
		_, tooLong := errors.AsType[*http.MaxBytesError](err)
		switch {
		case d.offset == d.want.size || d.want.size < 0 && errors.Is(err, io.EOF):
			d.failed = io.EOF
		case tooLong:
			d.failed = d.current.from.nonsense("blob %s decodes to more than %d bytes, the limit without a known size", d.want.digest, d.offset)
		case err != nil:
			d.noteBreak(err)
		}
		if err != nil || d.failed != nil {
			d.current.close()
			d.current = nil
		}
		if n > 0 {
			return n, nil
		}
	}
	return 0, d.failed
}

func (d *download) readCurrent(p []byte) (int, error) {
	if d.current.skip > 0 {
		if err := d.current.reachOffset(); err != nil {
			return 0, err
		}
	}
	if d.want.size >= 0 {
		p = p[:min(int64(len(p)), d.want.size-d.offset)]
	}
	return d.current.body.Read(p)
}

// noteBreak passes over a mirror that has stalled, or has broken off twice. Any connection may be cut once.
func (d *download) noteBreak(err error) {
	d.broke = d.current.from.brokeOff(err)
	via := d.current.from.mirror
	cappedRange := d.current.partial && errors.Is(err, io.EOF)
	switch {
	case via == nil || cappedRange:
	case errors.Is(err, errSilent) || slices.Contains(d.cut, via):
		via.note(d.ctx, d.broke, time.Now())
		d.request.passedOver = slices.DeleteFunc(d.request.passedOver, func(m *mirror) bool { return m == via })
		d.request.passedOver = append(d.request.passedOver, via)
	default:
		d.cut = append(d.cut, via)
	}
}

// resume opens the next stretch, or returns why there will be none.
func (d *download) resume() error {
	for ; d.attempts < maxResumes; d.attempts++ {
		if d.attempts > 0 {
			select {
			case <-time.After(d.client.timeouts.backoff << (d.attempts - 1)):
			case <-d.ctx.Done():
			}
		}
		if d.ctx.Err() != nil {
			return fmt.Errorf("%s: %w", d.name(), context.Cause(d.ctx))
		}
		err := d.open()
		if err == nil {
			d.attempts++
			return nil
		}
		// With a time to retry, open has itself waited for the link.
		if status := oci.StatusOf(err); status >= 400 && status < 500 || d.client.retry > 0 && linkDown(err) {
			return err
		}
		d.broke = err
	}
	if errors.Is(d.broke, io.EOF) { // wrapped, it could be taken for a good end
		d.broke = fmt.Errorf("%s: %w", d.broke.Error(), io.ErrUnexpectedEOF)
	}
	return fmt.Errorf("%s broke off at byte %d, and %d attempts to resume failed: %w", d.name(), d.offset, maxResumes, d.broke)
}

// Close only cancels, which releases the connection and is safe beside a Read.
func (d *download) Close() error {
	d.cancel()
	return nil
}

// Evident reports whether the source has shown that it has this very content for this login: by naming
// its digest, by a range of its size, or by the verified bytes. Otherwise only the digest at the end will tell.
func (b *Body) Evident() bool {
	d, isBlob := b.ReadCloser.(*download)
	return !isBlob || d.evident
}

// Reject is for a blob that has failed its digest. It returns the names of the mirrors that sent any of it, which are then
// asked last for a while, and whether the registry sent any. It may be called after Close, but not beside a Read.
func (b *Body) Reject() (mirrors []string, registry bool) {
	d, isBlob := b.ReadCloser.(*download)
	if !isBlob {
		return nil, true
	}
	now := time.Now()
	for _, via := range d.senders {
		if via != nil {
			via.wrongAt.Store(&now)
			mirrors = append(mirrors, via.source(d.client, d.request.repo).label)
		}
	}
	return mirrors, slices.Contains(d.senders, nil)
}
