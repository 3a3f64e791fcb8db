package upstream

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	// maxGatewayPageSize is the size up to which a response's length cannot distinguish a blob from a gateway's page.
	maxGatewayPageSize = 64 << 10
	// readAhead is how much of an unconfirmed body is inspected first. It holds a complete zstd block.
	readAhead = 256 << 10
	// maxUnsized bounds how much of an unconfirmed body is read or decoded when the blob's size is unknown.
	maxUnsized = 1 << 30
)

// errInterrupted marks a response whose body could not be read to its end.
var errInterrupted = errors.New("its response broke off")

// expectedBlob is what is known about a blob before it is requested.
type expectedBlob struct {
	digest digest.Digest
	size   int64 // -1 if unknown
}

func (w expectedBlob) limit() int64 {
	if w.size < 0 {
		return maxUnsized
	}
	return w.size
}

// blobResponse is one response with all or part of a blob.
type blobResponse struct {
	from      repoClient
	body      io.Reader
	response  io.Closer
	skip      int64 // bytes at its start that come before the wanted offset
	size      int64 // of the complete blob; -1 if unknown
	partial   bool
	bounded   bool // it ends where the requested range does
	mediaType string
	signedURL *url.URL // nil unless further ranges can be requested there
	reusedURL bool
	// confirmed is set when the response has shown that it is this blob, and not a page that a gateway sends for every
	// request.
	confirmed bool
}

func (b blobResponse) close() { _ = b.response.Close() } // it was only read

// awaitEnd reads the end of a chunked body, without which the connection cannot be reused.
func (b blobResponse) awaitEnd() {
	timer := time.AfterFunc(errorBodyTimeout, b.close)
	defer timer.Stop()
	_, _ = io.CopyN(io.Discard, b.body, 1)
}

// getBlob requests a blob. The body of the result is decoded, and starts at or before offset.
func (rc repoClient) getBlob(ctx context.Context, want expectedBlob, offset int64, byteRange string) (blobResponse, error) {
	r, err := rc.requestBlob(ctx, want.digest, byteRange)
	if err != nil {
		return blobResponse{}, err
	}
	return rc.readBlobResponse(ctx, r, want, offset, byteRange != "")
}

// readBlobResponse checks the response to a request for a blob, and closes it if it is of no use.
func (rc repoClient) readBlobResponse(
	ctx context.Context, r apiResponse, want expectedBlob, offset int64, rangeRequested bool,
) (blobResponse, error) {
	var err error
	got := blobResponse{
		signedURL: signedURLOf(r), reusedURL: r.reusedURL,
		from: rc, body: r.Body, response: r.Body,
		skip: offset, size: r.ContentLength, mediaType: r.Header.Get("Content-Type"),
	}
	got.confirmed = namedDigest(r) == want.digest && !isHTML(r.Header)
	encoded := len(encodingsOf(r.Header)) > 0
	unusableRange := r.StatusCode == http.StatusPartialContent && (encoded || isHTML(r.Header))
	first, _, size, ranged := parseContentRange(r.Header.Get("Content-Range"))
	switch {
	case r.StatusCode == http.StatusOK:
		if encoded || isHTML(r.Header) || got.size < 0 && !got.confirmed {
			err = rc.inspectBody(ctx, r, want, &got)
		}
	case rangeRequested && (r.StatusCode == http.StatusRequestedRangeNotSatisfiable || unusableRange):
		// Request the complete blob. Servers differ on whether a range counts encoded bytes, and a part of a page cannot
		// be distinguished from a part of a blob.
		r.Body.Close()
		return rc.getBlob(ctx, want, offset, "")
	case r.StatusCode == http.StatusPartialContent && ranged && first >= 0 && first <= offset:
		got.skip = offset - first
		got.size = size
		got.partial = true
		got.confirmed = got.confirmed || size > maxGatewayPageSize
	case r.StatusCode == http.StatusPartialContent:
		err = rc.invalidResponse("it sent range %.60q of blob %s when asked from byte %d",
			r.Header.Get("Content-Range"), want.digest, offset)
	default:
		return blobResponse{}, rc.errorFrom(ctx, r, "blob "+want.digest.String(), "BLOB_UNKNOWN")
	}
	switch {
	case err != nil:
	case got.size >= 0 && want.size >= 0 && got.size != want.size:
		err = rc.invalidResponse("it sends %d bytes for %s, which should have %d", got.size, want.digest, want.size)
	case got.size >= 0 && offset > got.size:
		err = oci.Errorf(http.StatusRequestedRangeNotSatisfiable, "RANGE_INVALID",
			"%s: blob %s has %d bytes, fewer than the offset %d", rc.label, want.digest, got.size, offset)
	default:
		return got, nil
	}
	got.close()
	return blobResponse{}, err
}

// inspectBody reads the start of a 200 response that may be a gateway's page or may be encoded, and updates got.
func (rc repoClient) inspectBody(ctx context.Context, r apiResponse, want expectedBlob, got *blobResponse) error {
	start, err := io.ReadAll(io.LimitReader(r.Body, readAhead+1))
	if err != nil {
		return rc.interrupted(err)
	}
	got.body = io.MultiReader(bytes.NewReader(start), r.Body)
	complete := len(start) <= readAhead
	verified := func(content []byte) bool {
		if want.digest.Algorithm().FromBytes(content) != want.digest {
			return false
		}
		got.body = bytes.NewReader(content)
		got.size = int64(len(content))
		got.confirmed = true
		return true
	}
	if complete && verified(start) {
		return nil
	}
	encodings := encodingsOf(r.Header)
	var decoded []byte
	if len(encodings) > 0 {
		decoded, _ = decodeStart(start, encodings, readAhead+1) // start may end anywhere
	}
	switch {
	case complete && len(decoded) <= readAhead:
		if verified(decoded) {
			return nil
		}
		return rc.notTheBlob(want.digest)
	case isHTML(r.Header) && namedDigest(r) != want.digest && r.ContentLength < 0:
		return rc.notTheBlob(want.digest)
	case len(decoded) == 0:
		return nil
	}

	// A storage service may label a gzip layer "Content-Encoding: gzip" and send it unchanged. It must then not be
	// decoded.
	asStored := !complete && want.size >= 0 && r.ContentLength == want.size
	sizesKnown := want.size >= 0 && r.ContentLength >= 0
	if !complete && !sizesKnown && !startsCompressed(decoded) {
		asStored, err = rc.sentAsStored(ctx, want, got)
		if err != nil {
			return err
		}
	}
	if asStored {
		return nil
	}
	limit := want.limit()
	// The bound on the input ends a stream that decodes to nothing.
	decoder, err := decode(io.LimitReader(got.body, 2*limit+readAhead), encodings)
	if err != nil {
		return rc.invalidResponse("what it sent for blob %s cannot be decoded: %v", want.digest, err)
	}
	got.body = http.MaxBytesReader(nil, io.NopCloser(decoder), limit)
	got.size = -1
	return nil
}

// sentAsStored reads an encoded body to its end, reports whether it matches the digest without decoding, and requests it
// again.
func (rc repoClient) sentAsStored(ctx context.Context, want expectedBlob, got *blobResponse) (bool, error) {
	verifier := want.digest.Verifier()
	if _, err := io.Copy(verifier, io.LimitReader(got.body, want.limit())); err != nil {
		return false, rc.interrupted(err)
	}
	got.close()
	r, err := rc.requestBlob(ctx, want.digest, "")
	if err != nil {
		return false, err
	}
	if r.StatusCode != http.StatusOK {
		return false, rc.errorFrom(ctx, r, "blob "+want.digest.String(), "BLOB_UNKNOWN")
	}
	got.body = r.Body
	got.response = r.Body
	return verifier.Verified(), nil
}

// awaitFirstByte waits until the response has delivered the byte at the wanted offset.
func (b *blobResponse) awaitFirstByte() error {
	buffered := bufio.NewReaderSize(b.body, 1)
	b.body = buffered
	if err := b.reachOffset(); err != nil {
		return err
	}
	_, err := buffered.Peek(1)
	return err
}

func (b *blobResponse) reachOffset() error {
	skip := b.skip
	b.skip = 0
	_, err := io.CopyN(io.Discard, b.body, skip)
	return unexpectedEOF(err)
}

// unexpectedEOF converts io.EOF, so that an early end is not mistaken for the normal one.
func unexpectedEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (rc repoClient) interrupted(err error) error {
	return fmt.Errorf("%s: %w: %w", rc.label, errInterrupted, unexpectedEOF(err))
}

func (rc repoClient) notTheBlob(d digest.Digest) error {
	return rc.invalidResponse("what it sent is not blob %s; is a login page in the way?", d)
}

// parseContentRange reads "bytes FIRST-LAST/SIZE". A "*" gives -1.
func parseContentRange(header string) (first, last, size int64, ok bool) {
	number := func(digits string) int64 {
		n, err := strconv.ParseUint(digits, 10, 63)
		ok = ok && err == nil
		return int64(n)
	}
	rest, ok := strings.CutPrefix(header, "bytes ")
	byteRange, total, _ := strings.Cut(rest, "/")
	first, last, size = -1, -1, -1
	if total != "*" {
		size = number(total)
	}
	if byteRange != "*" {
		from, to, _ := strings.Cut(byteRange, "-")
		first = number(from)
		last = number(to)
		ok = ok && first <= last && (size < 0 || last < size)
	}
	if !ok {
		return -1, -1, -1, false
	}
	return first, last, size, true
}
