// Package record defines what the mesh knows of images, and how two versions of
// that knowledge merge.
//
// Merging is commutative, associative and idempotent, so peers that have seen
// the same updates agree, whatever the order and the repeats. Values are never
// changed in place. The CBOR keys are the format on disk and between peers.
package record

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/fxamacker/cbor/v2"
)

// Kind tells the sorts of entry apart.
type Kind uint8

// The kinds of entry.
const (
	KindImage Kind = iota + 1
	KindTag
	KindGrants
	KindList
	KindPins
)

// Key names an entry. Pin sets have no repository, because every peer has them.
type Key struct {
	Repo string `cbor:"Repo"`
	Kind Kind   `cbor:"Kind"`
	ID   string `cbor:"ID"`
}

func (k Key) String() string { return fmt.Sprintf("%s\x00%d\x00%s", k.Repo, k.Kind, k.ID) }

// Compare orders keys.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(k.Repo, other.Repo), cmp.Compare(k.Kind, other.Kind), cmp.Compare(k.ID, other.ID))
}

// Entry is the unit of storage and exchange. Exactly one of its pointers is set.
type Entry struct {
	Repo   string  `cbor:"1,keyasint,omitempty"`
	Image  *Image  `cbor:"2,keyasint,omitempty"`
	Tag    *Tag    `cbor:"3,keyasint,omitempty"`
	Grants *Grants `cbor:"4,keyasint,omitempty"`
	List   *List   `cbor:"5,keyasint,omitempty"`
	Pins   *PinSet `cbor:"6,keyasint,omitempty"`
}

// ImageID names the image of an entry that has one.
func (e Entry) ImageID() ImageID { return ImageID{e.Repo, e.Image.Root.Digest} }

// Key returns the entry's key, which has no Kind if the entry is empty.
func (e Entry) Key() Key {
	switch {
	case e.Image != nil:
		return e.ImageID().Key()
	case e.Tag != nil:
		return Key{e.Repo, KindTag, e.Tag.Name}
	case e.Grants != nil:
		return Key{e.Repo, KindGrants, ""}
	case e.List != nil:
		return Key{e.Repo, KindList, e.List.ID}
	case e.Pins != nil:
		return Key{"", KindPins, e.Pins.Owner}
	default:
		return Key{}
	}
}

// Merge combines two versions of one entry. old may be empty.
func Merge(old, update Entry) Entry {
	merged := Entry{Repo: update.Repo}
	switch {
	case update.Image != nil:
		merged.Image = cmp.Or(old.Image, update.Image).Merge(update.Image)
	case update.Tag != nil:
		merged.Tag = cmp.Or(old.Tag, update.Tag).merge(update.Tag)
	case update.Grants != nil:
		merged.Grants = cmp.Or(old.Grants, update.Grants).merge(update.Grants)
	case update.List != nil:
		merged.List = cmp.Or(old.List, update.List).merge(update.List)
	case update.Pins != nil:
		merged.Pins = cmp.Or(old.Pins, update.Pins).merge(update.Pins)
	}
	return merged
}

// Validate refuses an entry that could mislead its readers, such as one whose digest is not fit for a path.
func (e Entry) Validate() error {
	set := 0
	for _, present := range []bool{e.Image != nil, e.Tag != nil, e.Grants != nil, e.List != nil, e.Pins != nil} {
		if present {
			set++
		}
	}
	switch {
	case set != 1 || (e.Repo == "") != (e.Pins != nil):
		return errors.New("not a kind of record that this release knows")
	case e.Image != nil:
		return e.Image.Validate()
	case e.Tag != nil && len(e.Tag.History) == 0:
		return errors.New("a tag without a digest")
	default:
		return nil
	}
}

// Encode returns the entry in CBOR. Equal entries have equal encodings.
func (e Entry) Encode() []byte {
	data, _ := cbor.Marshal(e) // plain fields always encode
	return data
}

// diskEntry is an Entry as it is stored. An unlisted status is among the listed ones, where the
// first release finds it after a rollback, and a field that it ignores names that status.
type diskEntry struct {
	Entry
	UnlistedPeer string `cbor:"100,keyasint,omitempty"`
}

// EncodeForDisk is Encode that keeps an image's unlisted status.
func (e Entry) EncodeForDisk() []byte {
	stored := diskEntry{Entry: e, UnlistedPeer: e.unlisted().Peer}
	if e.Image != nil {
		stored.Image = e.Image.Listed()
	}
	data, _ := cbor.Marshal(stored) // plain fields always encode
	return data
}

// Decode is the inverse of Encode and of EncodeForDisk, and validates.
func Decode(data []byte) (Entry, error) {
	var stored diskEntry
	if err := cbor.Unmarshal(data, &stored); err != nil {
		return Entry{}, err
	}
	e := stored.Entry
	if e.Image != nil && stored.UnlistedPeer != "" {
		e.Image = e.Image.WithUnlisted(e.Image.Replica(stored.UnlistedPeer))
	}
	return e, e.Validate()
}

func greater[T any](a, b T, compare func(T, T) int) T {
	if compare(a, b) >= 0 {
		return a
	}
	return b
}

// union joins two sets, sorted by id, combining the elements that share one.
func union[T any, ID cmp.Ordered](a, b []T, id func(T) ID, combine func(T, T) T) []T {
	all := slices.Concat(a, b)
	slices.SortStableFunc(all, func(x, y T) int { return cmp.Compare(id(x), id(y)) })
	joined := all[:0]
	for _, element := range all {
		if last := len(joined) - 1; last >= 0 && id(joined[last]) == id(element) {
			joined[last] = combine(joined[last], element)
		} else {
			joined = append(joined, element)
		}
	}
	return slices.Clone(joined) // without the spare capacity
}

// find looks for an element in a set that is sorted by id.
func find[T any, ID cmp.Ordered](set []T, wanted ID, id func(T) ID) (element T, found bool) {
	at, found := slices.BinarySearchFunc(set, wanted, func(element T, wanted ID) int { return cmp.Compare(id(element), wanted) })
	if found {
		element = set[at]
	}
	return element, found
}

func compareBool(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	default:
		return -1
	}
}
