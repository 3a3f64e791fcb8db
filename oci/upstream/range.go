package upstream

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci"
	"github.com/kuik-mesh/kuik-mesh/oci/ref"
)

// Range is a part of a blob.
type Range struct {
	// End is exclusive. Zero stands for the end of the blob.
	Start, End int64
	// Extra marks a request that the download can do without, such as one for an additional connection. It is neither
	// retried nor resumed, and its failure changes no other request. It fails with status 429 when the registry has no
	// room for a request that is not extra.
	Extra bool
}

// OpenBlobRange is OpenSizedBlob for one of several ranges of a blob. The body ends at part.End, unless it reports
// IgnoresRanges. Each open range has a connection of its own, which a later one reuses if the body was read to its end.
//
// A range that does not start at 0 continues the download, if the same credential has just read another range of the
// blob in this repository. It then goes first to the host that sent that one, reuses that host's signed URL, and is
// retried as a resumed download is. So its success does not show that the credential is still valid.
func (c *Client) OpenBlobRange(
	ctx context.Context, repo ref.Repository, credential oci.Credential, d digest.Digest, size int64, part Range,
) (*Body, error) {
	op := operation{repo: repo, credential: credential, purpose: forDownload, extra: part.Extra}
	key := sourceKeyOf(op, d)
	if part.Start > 0 || part.Extra {
		op.source = c.recentSource(key)
		op.resuming = op.source != nil
	}
	return c.openDownload(ctx, op, expectedBlob{digest: d, size: size}, part, &key)
}

// openDownload remembers the download's source under key, unless that is nil.
func (c *Client) openDownload(ctx context.Context, op operation, want expectedBlob, part Range, key *sourceKey) (*Body, error) {
	if err := checkDigest(op.repo, want.digest); err != nil {
		return nil, err
	}
	switch {
	case part.Start < 0:
		return nil, oci.Errorf(http.StatusRequestedRangeNotSatisfiable, "RANGE_INVALID", "%s: offset %d is negative", op.repo, part.Start)
	case part.End != 0 && part.End <= part.Start:
		return nil, oci.Errorf(http.StatusRequestedRangeNotSatisfiable, "RANGE_INVALID",
			"%s: the range from %d to %d is empty", op.repo, part.Start, part.End)
	case want.size >= 0 && part.End >= want.size:
		part.End = 0
	}
	ctx, cancel := context.WithCancelCause(ctx)
	download := &download{
		client: c, ctx: ctx, cancel: cancel, operation: op, want: want, sourceKey: key, offset: part.Start, end: part.End,
		pauses: &backoff.ExponentialBackOff{InitialInterval: c.timeouts.backoff, Multiplier: 2, MaxInterval: time.Minute},
	}
	if err := download.begin(); err != nil {
		cancel(nil)
		return nil, err
	}
	return &Body{ReadCloser: download, Size: download.want.size, MediaType: download.current.mediaType}, nil
}

// getRange requests a blob from offset to end, or to the blob's end if that is 0. If the host cannot send exactly that
// range, the response runs to the blob's end.
func (rc repoClient) getRange(ctx context.Context, want expectedBlob, offset, end int64) (blobResponse, error) {
	if end > 0 {
		r, err := rc.requestBlob(ctx, want.digest, fmt.Sprintf("bytes=%d-%d", offset, end-1))
		if err != nil {
			return blobResponse{}, err
		}
		if !mishandlesRange(r, offset, end) {
			got, err := rc.readBlobResponse(ctx, r, want, offset, true)
			got.bounded = got.partial
			return got, err
		}
		r.Body.Close()
	}
	var byteRange string
	if offset > 0 {
		byteRange = fmt.Sprintf("bytes=%d-", offset)
	}
	return rc.getBlob(ctx, want, offset, byteRange)
}

// mishandlesRange reports whether a response rejects the Range header, or has another range than was requested.
func mishandlesRange(r apiResponse, offset, end int64) bool {
	switch r.StatusCode {
	case http.StatusBadRequest, http.StatusRequestedRangeNotSatisfiable, http.StatusNotImplemented:
		return true
	case http.StatusPartialContent:
		first, last, size, ok := parseContentRange(r.Header.Get("Content-Range"))
		if size >= 0 {
			end = min(end, size)
		}
		return !ok || first != offset || last != end-1
	default:
		return false
	}
}

// IgnoresRanges reports whether a range was requested, and the host did not keep to it. The body still starts at the
// range's start, but it runs to the end of the blob. Each further range may cost a download of the complete blob.
func (b *Body) IgnoresRanges() bool {
	d, isBlob := b.ReadCloser.(*download)
	return isBlob && d.ignoresRanges
}

// ReusesURL reports whether the body was opened with the signed URL of an earlier range, without asking the registry.
func (b *Body) ReusesURL() bool {
	d, isBlob := b.ReadCloser.(*download)
	return isBlob && d.reusesURL
}
