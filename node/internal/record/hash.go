package record

import (
	"github.com/cespare/xxhash/v2"
	"github.com/fxamacker/cbor/v2"
)

// Schema is a set of record fields. Each has all the fields of those before it.
//
// Two peers compare records by the hash of the newest schema that both know. If a hash
// covered a field that one of them drops or cannot merge, they would never agree.
type Schema uint8

// The schemas.
const (
	// SchemaFirst has the fields of the first release.
	SchemaFirst Schema = iota
	// SchemaAbsences adds Image.Absences.
	SchemaAbsences
	// SchemaSamples adds Image.Trim and Image.SoughtAt.
	SchemaSamples

	// SchemaCurrent has all the fields that this release knows.
	SchemaCurrent = SchemaSamples
)

// Hashes has an entry's hash under each schema.
type Hashes [SchemaCurrent + 1]uint64

// Hashes returns the entry's hashes. They are equal for entries that agree on a schema's fields.
func (e Entry) Hashes() Hashes {
	current := e.knownHash()
	hashes := Hashes{SchemaFirst: current, SchemaAbsences: current, SchemaSamples: current}
	if e.Image == nil {
		return hashes
	}
	older := *e.Image
	if older.Trim != nil || older.SoughtAt != 0 {
		older.Trim = nil
		older.SoughtAt = 0
		hashes[SchemaAbsences] = Entry{Repo: e.Repo, Image: &older}.knownHash()
		hashes[SchemaFirst] = hashes[SchemaAbsences]
	}
	if len(older.Absences) > 0 {
		older.Absences = nil
		hashes[SchemaFirst] = Entry{Repo: e.Repo, Image: &older}.knownHash()
	}
	return hashes
}

// Hash is the entry's hash under SchemaFirst, which every peer knows.
func (e Entry) Hash() uint64 { return e.Hashes()[SchemaFirst] }

// knownHash hashes the encoding that the entry would have without its unknown fields.
func (e Entry) knownHash() uint64 {
	known := struct {
		Repo   string       `cbor:"1,keyasint,omitempty"`
		Image  *knownImage  `cbor:"2,keyasint,omitempty"`
		Tag    *knownTag    `cbor:"3,keyasint,omitempty"`
		Grants *knownGrants `cbor:"4,keyasint,omitempty"`
		List   *knownList   `cbor:"5,keyasint,omitempty"`
		Pins   *knownPinSet `cbor:"6,keyasint,omitempty"`
	}{e.Repo, (*knownImage)(e.Image), (*knownTag)(e.Tag), (*knownGrants)(e.Grants), (*knownList)(e.List), (*knownPinSet)(e.Pins)}
	data, _ := cbor.Marshal(known) // plain fields always encode
	return xxhash.Sum64(data)
}
