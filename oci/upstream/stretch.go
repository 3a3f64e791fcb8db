package upstream

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/oci"
)

const (
	// pageSize is the size up to which a blob's length says too little to tell it from a page.
	pageSize = 64 << 10
	// readAhead is how much of a doubtful body is looked at first. It holds a whole zstd block.
	readAhead = 256 << 10
	// maxUnsized bounds what is read or decoded of a doubtful body when nobody has told the blob's size.
	maxUnsized = 1 << 30
)

// errBrokeOff marks a body that failed while it was read ahead.
var errBrokeOff = errors.New("its response broke off")

// wantedBlob is what is known of a blob before a source is asked.
type wantedBlob struct {
	digest digest.Digest
	size   int64 // -1 if unknown
}

func (w wantedBlob) limit() int64 {
	if w.size < 0 {
		return maxUnsized
	}
	return w.size
}

// stretch is one response's worth of a blob.
type stretch struct {
	from      source
	body      io.Reader
	response  io.Closer
	skip      int64 // bytes at its start that come before the wanted offset
	size      int64 // of the whole blob; -1 if unknown
	partial   bool
	mediaType string
	// evident is set when the response has shown that it is about this blob, and no page that answers every request.
	evident bool
}

func (st stretch) close() { _ = st.response.Close() } // it was only read

// getBlob returns the blob's bytes, decoded, from offset or before.
func (s source) getBlob(ctx context.Context, want wantedBlob, offset int64, span string) (stretch, error) {
	r, err := s.requestBlob(ctx, want.digest, span)
	if err != nil {
		return stretch{}, err
	}
	got := stretch{from: s, body: r.Body, response: r.Body, skip: offset, size: r.ContentLength, mediaType: r.Header.Get("Content-Type")}
	got.evident = namedDigest(r) == want.digest && !isHTML(r.Header)
	encoded := len(encodingsOf(r.Header)) > 0
	unusableRange := r.StatusCode == http.StatusPartialContent && (encoded || isHTML(r.Header))
	first, size, ranged := parseContentRange(r.Header.Get("Content-Range"))
	switch {
	case r.StatusCode == http.StatusOK:
		if encoded || isHTML(r.Header) || got.size < 0 && !got.evident {
			err = s.examine(ctx, r, want, &got)
		}
	case span != "" && (r.StatusCode == http.StatusRequestedRangeNotSatisfiable || unusableRange):
		// Servers differ on whether a range counts encoded bytes, and a part of a page cannot be told from a part of a blob.
		r.Body.Close()
		return s.getBlob(ctx, want, offset, "")
	case r.StatusCode == http.StatusPartialContent && ranged && first >= 0 && first <= offset:
		got.skip, got.size, got.partial = offset-first, size, true
		got.evident = got.evident || size > pageSize
	case r.StatusCode == http.StatusPartialContent:
		err = s.nonsense("it sent range %.60q of blob %s when asked from byte %d", r.Header.Get("Content-Range"), want.digest, offset)
	default:
		return stretch{}, s.refusal(ctx, r, "blob "+want.digest.String(), "BLOB_UNKNOWN")
	}
	switch {
	case err != nil:
	case got.size >= 0 && want.size >= 0 && got.size != want.size:
		err = s.nonsense("it sends %d bytes for %s, which should have %d", got.size, want.digest, want.size)
	case got.size >= 0 && offset > got.size:
		err = oci.Errorf(http.StatusRequestedRangeNotSatisfiable, "RANGE_INVALID",
			"%s: blob %s has %d bytes, fewer than the offset %d", s.label, want.digest, got.size, offset)
	default:
		return got, nil
	}
	got.close()
	return stretch{}, err
}

func (s source) requestBlob(ctx context.Context, d digest.Digest, span string) (reply, error) {
	return s.do(ctx, query{method: http.MethodGet, target: s.target("blobs", d.String()), span: span})
}

// examine reads ahead in a whole body that may be a page, or may be encoded, and corrects got.
func (s source) examine(ctx context.Context, r reply, want wantedBlob, got *stretch) error {
	start, err := io.ReadAll(io.LimitReader(r.Body, readAhead+1))
	if err != nil {
		return s.brokeOff(err)
	}
	got.body = io.MultiReader(bytes.NewReader(start), r.Body)
	complete := len(start) <= readAhead
	verified := func(content []byte) bool {
		if want.digest.Algorithm().FromBytes(content) != want.digest {
			return false
		}
		got.body, got.size, got.evident = bytes.NewReader(content), int64(len(content)), true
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
		return s.notTheBlob(want.digest)
	case isHTML(r.Header) && namedDigest(r) != want.digest && r.ContentLength < 0:
		return s.notTheBlob(want.digest)
	case len(decoded) == 0:
		return nil
	}

	// Storage may call a gzip layer "Content-Encoding: gzip" and send it as it is.
	asStored := !complete && want.size >= 0 && r.ContentLength == want.size
	if sizesTell := want.size >= 0 && r.ContentLength >= 0; !complete && !sizesTell && !startsCompressed(decoded) {
		if asStored, err = s.sentAsStored(ctx, want, got); err != nil {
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
		return s.nonsense("what it sent for blob %s cannot be decoded: %v", want.digest, err)
	}
	got.body, got.size = http.MaxBytesReader(nil, io.NopCloser(decoder), limit), -1
	return nil
}

// sentAsStored reads an encoded body through to see whether it is the blob itself, and opens it again.
func (s source) sentAsStored(ctx context.Context, want wantedBlob, got *stretch) (bool, error) {
	limit := want.limit()
	verifier := want.digest.Verifier()
	if _, err := io.Copy(verifier, io.LimitReader(got.body, limit)); err != nil {
		return false, s.brokeOff(err)
	}
	got.close()
	r, err := s.requestBlob(ctx, want.digest, "")
	if err != nil {
		return false, err
	}
	if r.StatusCode != http.StatusOK {
		return false, s.refusal(ctx, r, "blob "+want.digest.String(), "BLOB_UNKNOWN")
	}
	got.body, got.response = r.Body, r.Body
	return verifier.Verified(), nil
}

// awaitFirstByte waits until the stretch has a byte at the wanted offset.
func (st *stretch) awaitFirstByte() error {
	buffered := bufio.NewReaderSize(st.body, 1)
	st.body = buffered
	if err := st.reachOffset(); err != nil {
		return err
	}
	_, err := buffered.Peek(1)
	return err
}

func (st *stretch) reachOffset() error {
	skip := st.skip
	st.skip = 0
	_, err := io.CopyN(io.Discard, st.body, skip)
	return unexpectedEOF(err)
}

// unexpectedEOF keeps an early end from being taken for a good one.
func unexpectedEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (s source) brokeOff(err error) error {
	return fmt.Errorf("%s: %w: %w", s.label, errBrokeOff, unexpectedEOF(err))
}

func (s source) notTheBlob(d digest.Digest) error {
	return s.nonsense("what it sent is not blob %s; is a login page in the way?", d)
}

// parseContentRange reads "bytes FIRST-LAST/SIZE". A "*" gives -1.
func parseContentRange(header string) (first, size int64, ok bool) {
	number := func(digits string) int64 {
		n, err := strconv.ParseUint(digits, 10, 63)
		ok = ok && err == nil
		return int64(n)
	}
	rest, ok := strings.CutPrefix(header, "bytes ")
	span, total, _ := strings.Cut(rest, "/")
	first, size = -1, -1
	if total != "*" {
		size = number(total)
	}
	if span != "*" {
		from, to, _ := strings.Cut(span, "-")
		first = number(from)
		last := number(to)
		ok = ok && first <= last && (size < 0 || last < size)
	}
	if !ok {
		return -1, -1, false
	}
	return first, size, true
}
