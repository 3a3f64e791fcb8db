// Package transfer moves blob bytes between peers, as ranged HTTP/1.1 over mutual TLS.
//
// It has connections of its own so that a call with a short deadline never
// queues behind a layer. It sees content only through Content, and leaves the
// checking of digests to the receiver.
package transfer

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/url"
	"strconv"
	"strings"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// The errors that a child acts on. Their texts are sent to it, as they were by the first release.
var (
	// ErrAbsent means that the peer has no bytes of the blob that it may send.
	ErrAbsent = errors.New("it does not have the blob")
	// ErrOutOfTurn means that the peer's download comes after ours in the distribution tree, so reading from it could form a cycle.
	ErrOutOfTurn = errors.New("its download stands behind ours")
)

const (
	blobPath       = "/v1/blob"
	labelHeader    = "Kuik-Label"
	sizeHeader     = "Kuik-Size"
	completeHeader = "Kuik-Complete"
)

// Request asks for a blob from an offset to its end, or for a range of it.
type Request struct {
	// Scope is the registry of the child's download. A peer sends bytes that it has not verified yet only if they come from there.
	Scope, Digest string
	Offset        int64
	// End is the offset after the last byte wanted, or 0 for the blob's end. It may lie past the blob's end.
	// The first release refuses a request that has one.
	End    int64
	Ticket wave.Ticket
	// Background marks a transfer that no runtime is waiting for.
	Background bool
}

// About describes the blob that is being sent.
type About struct {
	Size     int64
	Label    string
	Complete bool
}

// Source is a blob, complete or still downloading, that is being read for one child.
type Source interface {
	About() About
	// Next waits until there are bytes at offset, and returns some. They are valid until the next call.
	Next(ctx context.Context, offset int64) ([]byte, error)
	Close()
}

// Content finds the blob for a request, or fails with ErrAbsent or ErrOutOfTurn.
type Content interface {
	Source(ctx context.Context, request Request) (Source, error)
}

func (r Request) query() string {
	return url.Values{
		"scope": {r.Scope}, "digest": {r.Digest}, "background": {strconv.FormatBool(r.Background)},
		"ticket": {fmt.Sprintf("%d.%d.%s", r.Ticket.Zone, r.Ticket.Start, r.Ticket.Peer)},
	}.Encode()
}

func (r Request) byteRange() string {
	if r.End == 0 {
		return fmt.Sprintf("bytes=%d-", r.Offset)
	}
	return fmt.Sprintf("bytes=%d-%d", r.Offset, r.End-1)
}

// endIn returns the offset at which the response ends, for a blob of this size.
func (r Request) endIn(size int64) int64 {
	if r.End == 0 {
		return size
	}
	return min(r.End, size)
}

func parseRange(byteRange string) (offset, end int64, err error) {
	firstText, lastText, _ := strings.Cut(strings.TrimPrefix(byteRange, "bytes="), "-")
	first, err := strconv.ParseUint(firstText, 10, 63)
	if err != nil || lastText == "" {
		return int64(first), 0, err
	}
	last, err := strconv.ParseUint(lastText, 10, 63)
	if err != nil {
		return 0, 0, err
	}
	offset, end = int64(first), int64(min(last+1, math.MaxInt64))
	if end <= offset {
		return 0, 0, errors.New("the range is empty")
	}
	return offset, end, nil
}

func parseRequest(query, byteRange string) (Request, error) {
	values, queryErr := url.ParseQuery(query)
	zoneText, rest, _ := strings.Cut(values.Get("ticket"), ".")
	startText, peer, _ := strings.Cut(rest, ".")
	zone, zoneErr := strconv.ParseUint(zoneText, 10, 32)
	start, startErr := strconv.ParseInt(startText, 10, 64)
	offset, end, rangeErr := parseRange(byteRange)
	if err := errors.Join(queryErr, zoneErr, startErr, rangeErr); err != nil {
		return Request{}, fmt.Errorf("malformed request: %w", err)
	}
	return Request{
		Scope: values.Get("scope"), Digest: values.Get("digest"), Offset: offset, End: end,
		Ticket: wave.Ticket{Zone: uint32(zone), Start: start, Peer: peer}, Background: values.Get("background") == "true",
	}, nil
}
