package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

// maxResumes is how many times in a row a download is reopened without receiving a byte.
const maxResumes = 4

// download reads one blob, or one range of it, from as many responses as it takes.
type download struct {
	client    *Client
	ctx       context.Context
	cancel    context.CancelCauseFunc
	operation operation
	want      expectedBlob
	sourceKey *sourceKey // nil unless other ranges may follow
	end       int64      // 0 for the end of the blob

	confirmed       bool      // the first response was confirmed to be this blob
	ignoresRanges   bool      // the first response did not keep to the requested range
	reusesURL       bool      // the first response came from the signed URL of an earlier range
	senders         []*mirror // the mirrors that have delivered bytes; nil is the registry
	interruptedOnce []*mirror // the mirrors whose response has been interrupted once

	current  *blobResponse // nil between two responses
	offset   int64
	attempts int             // to resume, since the last byte
	pauses   backoff.BackOff // between those attempts
	lastErr  error           // why the last response ended
	finalErr error           // what every further Read returns
}

func (d *download) name() string { return d.operation.repo.String() + "@" + d.want.digest.String() }

// begin opens the first response.
func (d *download) begin() error {
	if err := d.openFirst(); err != nil {
		return err
	}
	d.confirmed = d.current.confirmed
	d.reusesURL = d.current.reusedURL
	d.ignoresRanges = d.end > 0 && !d.current.bounded || d.offset > 0 && !d.current.partial
	if d.ignoresRanges {
		d.end = 0
	}
	d.operation.resuming = true
	return nil
}

func (d *download) openFirst() error {
	switch {
	case d.operation.extra:
		if err := d.client.extraRequestsTo(d.operation.repo.Registry).admit(d); err != nil {
			return err
		}
		err := d.open()
		if cause := context.Cause(d.ctx); err != nil && overloaded(cause) {
			return cause
		}
		return err
	case d.operation.resuming:
		return d.resume()
	}
	err := d.open()
	if errors.Is(err, errInterrupted) {
		return d.resume()
	}
	return err
}

func (d *download) open() error {
	next, err := tryHostsWithRetry(d.ctx, d.client, d.operation, func(ctx context.Context, rc repoClient) (blobResponse, error) {
		got, err := rc.getRange(ctx, d.want, d.offset, d.end)
		// A mirror may send headers before it has the blob, so its attempt succeeds only with the first byte.
		// An extra request has no other host to go to, and must not download all that precedes its range.
		if err == nil && rc.mirror != nil && got.size != d.offset && !d.operation.extra {
			if err := got.awaitFirstByte(); err != nil {
				got.close()
				return blobResponse{}, rc.interrupted(err)
			}
		}
		return got, err
	})
	if err != nil {
		return err
	}
	d.current = &next
	d.want.size = max(d.want.size, next.size)
	if d.sourceKey != nil {
		d.operation.source = d.client.rememberSource(*d.sourceKey, next)
	}
	return nil
}

func (d *download) Read(p []byte) (int, error) {
	for len(p) > 0 && d.finalErr == nil {
		if d.current == nil {
			d.finalErr = d.resume()
			continue
		}
		n, err := d.readCurrent(p)
		d.offset += int64(n)
		if n > 0 {
			if d.operation.source != nil {
				d.operation.source.touch()
			}
			d.attempts = 0
			d.pauses.Reset()
			if !slices.Contains(d.senders, d.current.from.mirror) {
				d.senders = append(d.senders, d.current.from.mirror)
			}
		}
		_, tooLong := errors.AsType[*http.MaxBytesError](err)
		switch {
		case d.offset == d.limit() || d.want.size < 0 && !d.current.bounded && errors.Is(err, io.EOF):
			d.finalErr = io.EOF
			if err == nil && d.current.partial && (d.current.bounded || d.offset == d.want.size) {
				d.current.awaitEnd()
			}
		case tooLong:
			d.finalErr = d.current.from.invalidResponse("blob %s decodes to more than %d bytes, the limit without a known size",
				d.want.digest, d.offset)
		case err != nil && d.operation.extra:
			d.finalErr = cmp.Or(context.Cause(d.ctx), d.current.from.interrupted(err))
		case err != nil:
			d.recordInterruption(err)
		}
		if err != nil || d.finalErr != nil {
			d.current.close()
			d.current = nil
		}
		if n > 0 {
			return n, nil
		}
	}
	return 0, d.finalErr
}

// limit returns the offset at which the download ends, or -1 if that is unknown.
func (d *download) limit() int64 {
	if d.end > 0 && (d.want.size < 0 || d.end < d.want.size) {
		return d.end
	}
	return d.want.size
}

func (d *download) readCurrent(p []byte) (int, error) {
	if d.current.skip > 0 {
		if err := d.current.reachOffset(); err != nil {
			return 0, err
		}
	}
	if limit := d.limit(); limit >= 0 {
		p = p[:min(int64(len(p)), limit-d.offset)]
	}
	return d.current.body.Read(p)
}

// recordInterruption demotes a mirror that has stalled, or whose response has been interrupted twice. One interruption
// can happen to any connection.
func (d *download) recordInterruption(err error) {
	d.lastErr = d.current.from.interrupted(err)
	via := d.current.from.mirror
	cappedRange := d.current.partial && errors.Is(err, io.EOF)
	switch {
	case via == nil || cappedRange:
	case errors.Is(err, errTimeout) || slices.Contains(d.interruptedOnce, via):
		via.recordResult(d.ctx, d.lastErr)
		d.operation.failedMirrors = slices.DeleteFunc(d.operation.failedMirrors, func(m *mirror) bool { return m == via })
		d.operation.failedMirrors = append(d.operation.failedMirrors, via)
	default:
		d.interruptedOnce = append(d.interruptedOnce, via)
	}
}

// resume opens the next response, or returns the error that ends the download.
func (d *download) resume() error {
	for ; d.attempts < maxResumes; d.attempts++ {
		if d.attempts > 0 {
			select {
			case <-time.After(d.pauses.NextBackOff()):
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
		// If Config.Retry is set, open has already waited for the link.
		if status := oci.StatusOf(err); status >= 400 && status < 500 || d.client.retry > 0 && linkDown(err) {
			return err
		}
		d.lastErr = err
	}
	if errors.Is(d.lastErr, io.EOF) { // a wrapped io.EOF could be mistaken for the normal end
		d.lastErr = fmt.Errorf("%s: %w", d.lastErr.Error(), io.ErrUnexpectedEOF)
	}
	return fmt.Errorf("%s broke off at byte %d, and %d attempts to resume failed: %w", d.name(), d.offset, maxResumes, d.lastErr)
}

// Close cancels the download, which releases the connection. It is safe to call during a Read.
func (d *download) Close() error {
	d.cancel(nil)
	return nil
}

// Evident reports whether the host has shown that it has exactly this content for this credential: by naming its digest,
// by a range response with its size, or by verified bytes. Otherwise that is known only once the caller has verified the
// digest.
func (b *Body) Evident() bool {
	d, isBlob := b.ReadCloser.(*download)
	return !isBlob || d.confirmed
}

// Reject reports that the blob did not match its digest. It returns the names of the mirrors that sent any of it, which
// are then tried last for a while, and whether the registry sent any. It may be called after Close, but not during a
// Read.
func (b *Body) Reject() (mirrors []string, registry bool) {
	d, isBlob := b.ReadCloser.(*download)
	if !isBlob {
		return nil, true
	}
	if d.sourceKey != nil {
		d.client.sources.Remove(*d.sourceKey)
	}
	now := time.Now()
	for _, via := range d.senders {
		if via != nil {
			via.corruptAt.Store(&now)
			mirrors = append(mirrors, via.repoClient(d.client, d.operation.repo).label)
		}
	}
	return mirrors, slices.Contains(d.senders, nil)
}
