package record

import (
	"github.com/opencontainers/go-digest"

	"github.com/kuik-mesh/kuik-mesh/node/rules/tags"
)

// Tag is the history of the digests that a tag has pointed at.
type Tag struct {
	Name string `cbor:"1,keyasint"`
	// History is newest first, with each digest once.
	History []Move `cbor:"2,keyasint"`
	// CheckedAt is when upstream last confirmed it.
	CheckedAt Timestamp `cbor:"3,keyasint,omitempty"`

	unknown unknownFields
}

// Move is one step of a tag's history.
type Move = tags.Move

// Head is the newest move, or the zero Move for a nil tag.
func (t *Tag) Head() Move {
	if t == nil || len(t.History) == 0 {
		return Move{}
	}
	return t.History[0]
}

// Newest returns the newest digest that is usable.
func (t *Tag) Newest(usable func(digest.Digest) bool) (digest.Digest, bool) {
	if t != nil {
		for _, move := range t.History {
			if usable(move.Digest) {
				return move.Digest, true
			}
		}
	}
	return "", false
}

func (t *Tag) merge(other *Tag) *Tag {
	return &Tag{
		Name:      t.Name,
		History:   tags.Merge(t.History, other.History),
		CheckedAt: max(t.CheckedAt, other.CheckedAt),
		unknown:   t.unknown.merge(other.unknown),
	}
}
