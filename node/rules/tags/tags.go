// Package tags decides which digest a tag resolves to: how upstream's responses are ordered,
// and which recorded digest to serve when upstream is unavailable. It does no I/O.
package tags

import (
	"cmp"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"
)

// maxHistory is how many digests a tag remembers. Older ones are kept because the newest may be incomplete when upstream fails.
const maxHistory = 16

// Move records that upstream resolved a tag to a different digest than the record had.
// The CBOR keys are the format on disk and between peers.
type Move struct {
	// Version is one more than the version that the writer read before it asked upstream.
	// Moves are ordered by Version first, so that clock skew cannot reorder them.
	Version uint64 `cbor:"1,keyasint"`
	// Time is in milliseconds since 1970.
	Time   int64         `cbor:"2,keyasint"`
	Writer string        `cbor:"3,keyasint"`
	Digest digest.Digest `cbor:"4,keyasint"`
}

// Compare orders moves, oldest first.
func (m Move) Compare(o Move) int {
	return cmp.Or(cmp.Compare(m.Version, o.Version), cmp.Compare(m.Time, o.Time),
		cmp.Compare(m.Writer, o.Writer), cmp.Compare(m.Digest, o.Digest))
}

// Observe returns the record's new head after upstream resolved a tag to answer. before and after are
// the heads before the request and after the response. If the head changed to another digest in between,
// answer may be the older of the two, so the caller must ask upstream again.
func Observe(before, after Move, answer digest.Digest, now time.Time, writer string) (head Move, askAgain bool) {
	switch {
	case after.Digest == answer:
		return after, false
	case after != before:
		return after, true
	default:
		return Move{Version: before.Version + 1, Time: now.UnixMilli(), Writer: writer, Digest: answer}, false
	}
}

// Merge joins two histories into one that is newest first and has each digest once.
// The result does not depend on the order of merges, or on repeats.
func Merge(a, b []Move) []Move {
	all := slices.Concat(a, b)
	slices.SortFunc(all, func(x, y Move) int { return y.Compare(x) })
	var history []Move
	for _, move := range all {
		if len(history) < maxHistory && !slices.ContainsFunc(history, func(newer Move) bool { return newer.Digest == move.Digest }) {
			history = append(history, move)
		}
	}
	return history
}

// Presence is how much of an image the mesh can give a caller.
type Presence uint8

// The presences.
const (
	Absent  Presence = iota // nothing, or nothing that this caller may read
	Partial                 // some peer reports an incomplete replica
	Whole                   // a live peer has a complete replica
)

// StandIn picks the image to serve in place of upstream, from images that are newest first. It prefers
// the newest complete one. Failing that, it picks the newest partial one, which is better than an error.
func StandIn[Image any](images []Image, presence func(Image) Presence) (chosen Image, best Presence) {
	for _, image := range images {
		if p := presence(image); p > best {
			chosen, best = image, p
			if best == Whole {
				break
			}
		}
	}
	return chosen, best
}
