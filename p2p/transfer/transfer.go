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

// Request asks for a blob from an offset to its end.
type Request struct {
	// Scope is the registry of the child's download. A peer sends bytes that it has not verified yet only if they come from there.
	Scope, Digest string
	Offset        int64
	Ticket        wave.Ticket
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

func (r Request) byteRange() string { return fmt.Sprintf("bytes=%d-", r.Offset) }

func parseRequest(query, byteRange string) (Request, error) {
	values, queryErr := url.ParseQuery(query)
	zoneText, rest, _ := strings.Cut(values.Get("ticket"), ".")
	startText, peer, _ := strings.Cut(rest, ".")
	zone, zoneErr := strconv.ParseUint(zoneText, 10, 32)
	start, startErr := strconv.ParseInt(startText, 10, 64)
	offset, offsetErr := strconv.ParseUint(strings.TrimSuffix(strings.TrimPrefix(byteRange, "bytes="), "-"), 10, 63)
	if err := errors.Join(queryErr, zoneErr, startErr, offsetErr); err != nil {
		return Request{}, fmt.Errorf("malformed request: %w", err)
	}
	return Request{
		Scope: values.Get("scope"), Digest: values.Get("digest"), Offset: int64(offset),
		Ticket: wave.Ticket{Zone: uint32(zone), Start: start, Peer: peer}, Background: values.Get("background") == "true",
	}, nil
}
