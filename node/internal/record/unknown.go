package record

import (
	"bytes"
	"errors"
	"maps"
	"slices"

	"github.com/fxamacker/cbor/v2"
)

// unknownFields holds, by CBOR key, the fields that a later release has added to a record.
// They are stored, merged and passed on without being understood, and no hash covers them.
//
// Only the top level of an Image, Tag, Grants, List or PinSet keeps unknown fields. The values nested
// in them, such as replica statuses and items, are too many to decode one by one and so cannot gain fields.
// To say more about them, add a top-level list that refers to them by peer or by digest.
type unknownFields map[int64]cbor.RawMessage

// merge keeps every field of both sides. Of two values for one key it takes the greater encoding,
// which is arbitrary but the same on all peers. Peers that understand the field merge it properly.
func (u unknownFields) merge(other unknownFields) unknownFields {
	if len(other) == 0 {
		return u
	}
	merged := maps.Clone(other)
	for key, value := range u {
		if bytes.Compare(value, merged[key]) > 0 {
			merged[key] = value
		}
	}
	return merged
}

// encodeRecord encodes the known fields of a record together with its unknown ones.
func encodeRecord[Known any](known *Known, unknown unknownFields) ([]byte, error) {
	if len(unknown) == 0 {
		return cbor.Marshal(known)
	}
	fields, err := fieldsOf(known)
	if err != nil {
		return nil, err
	}
	all := maps.Clone(unknown)
	maps.Copy(all, fields)
	sorted, _ := cbor.EncOptions{Sort: cbor.SortCoreDeterministic}.EncMode() // the options are valid
	return sorted.Marshal(all)
}

// decodeRecord decodes the known fields of a record and returns the others.
func decodeRecord[Known any](data []byte, known *Known) (unknownFields, error) {
	// Nearly all records have no unknown field, and are decoded in this one pass.
	strict, _ := cbor.DecOptions{ExtraReturnErrors: cbor.ExtraDecErrorUnknownField}.DecMode() // the options are valid
	err := strict.Unmarshal(data, known)
	if _, hasUnknown := errors.AsType[*cbor.UnknownFieldError](err); !hasUnknown {
		return nil, err
	}
	var unknown unknownFields
	if err := errors.Join(cbor.Unmarshal(data, known), cbor.Unmarshal(data, &unknown)); err != nil {
		return nil, err
	}
	fields, err := fieldsOf(known)
	for key := range fields {
		delete(unknown, key)
	}
	return unknown, err
}

func fieldsOf[Known any](known *Known) (map[int64]cbor.RawMessage, error) {
	data, err := cbor.Marshal(known)
	if err != nil {
		return nil, err
	}
	var fields map[int64]cbor.RawMessage
	err = cbor.Unmarshal(data, &fields)
	return fields, err
}

// These types have the fields of the records and not their methods, so that encoding them does not recurse.
type (
	knownImage  Image
	knownTag    Tag
	knownGrants Grants
	knownList   List
	knownPinSet PinSet
)

// MarshalCBOR includes the unknown fields.
func (i *Image) MarshalCBOR() ([]byte, error) { return encodeRecord((*knownImage)(i), i.unknown) }

// UnmarshalCBOR keeps the unknown fields.
func (i *Image) UnmarshalCBOR(data []byte) (err error) {
	i.unknown, err = decodeRecord(data, (*knownImage)(i))
	return err
}

// MarshalCBOR includes the unknown fields.
func (t *Tag) MarshalCBOR() ([]byte, error) { return encodeRecord((*knownTag)(t), t.unknown) }

// UnmarshalCBOR keeps the unknown fields.
func (t *Tag) UnmarshalCBOR(data []byte) (err error) {
	t.unknown, err = decodeRecord(data, (*knownTag)(t))
	return err
}

// MarshalCBOR includes the unknown fields.
func (g *Grants) MarshalCBOR() ([]byte, error) { return encodeRecord((*knownGrants)(g), g.unknown) }

// UnmarshalCBOR keeps the unknown fields.
func (g *Grants) UnmarshalCBOR(data []byte) (err error) {
	g.unknown, err = decodeRecord(data, (*knownGrants)(g))
	return err
}

// MarshalCBOR includes the unknown fields.
func (l *List) MarshalCBOR() ([]byte, error) { return encodeRecord((*knownList)(l), l.unknown) }

// UnmarshalCBOR keeps the unknown fields.
func (l *List) UnmarshalCBOR(data []byte) (err error) {
	l.unknown, err = decodeRecord(data, (*knownList)(l))
	return err
}

// MarshalCBOR includes the unknown fields.
func (s *PinSet) MarshalCBOR() ([]byte, error) { return encodeRecord((*knownPinSet)(s), s.unknown) }

// UnmarshalCBOR keeps the unknown fields.
func (s *PinSet) UnmarshalCBOR(data []byte) (err error) {
	s.unknown, err = decodeRecord(data, (*knownPinSet)(s))
	return err
}

func (e Entry) unknownFields() unknownFields {
	switch {
	case e.Image != nil:
		return e.Image.unknown
	case e.Tag != nil:
		return e.Tag.unknown
	case e.Grants != nil:
		return e.Grants.unknown
	case e.List != nil:
		return e.List.unknown
	case e.Pins != nil:
		return e.Pins.unknown
	default:
		return nil
	}
}

// SameUnhashedFields reports whether two versions of an entry agree on the fields that no hash covers.
func (e Entry) SameUnhashedFields(other Entry) bool {
	return maps.EqualFunc(e.unknownFields(), other.unknownFields(), slices.Equal) && e.unlisted() == other.unlisted()
}

func (e Entry) unlisted() ReplicaStatus {
	if e.Image == nil || e.Image.Unlisted == nil {
		return ReplicaStatus{}
	}
	return *e.Image.Unlisted
}
