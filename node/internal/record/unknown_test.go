package record

import (
	"math/rand/v2"
	"testing"

	"github.com/fxamacker/cbor/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const laterKey = 40

// withLaterField encodes an entry as a later release would that has added a field to its kind of record.
func withLaterField(t *testing.T, e Entry, value string) []byte {
	t.Helper()
	var outer, inner map[int]cbor.RawMessage
	require.NoError(t, cbor.Unmarshal(e.Encode(), &outer))
	kindKey := int(e.Key().Kind) + 1
	require.NoError(t, cbor.Unmarshal(outer[kindKey], &inner))
	var err error
	inner[laterKey], err = cbor.Marshal(value)
	require.NoError(t, err)
	outer[kindKey], err = cbor.Marshal(inner)
	require.NoError(t, err)
	data, err := cbor.Marshal(outer)
	require.NoError(t, err)
	return data
}

func laterField(t *testing.T, e Entry) (value string) {
	t.Helper()
	var outer, inner map[int]cbor.RawMessage
	require.NoError(t, cbor.Unmarshal(e.Encode(), &outer))
	require.NoError(t, cbor.Unmarshal(outer[int(e.Key().Kind)+1], &inner))
	require.NoError(t, cbor.Unmarshal(inner[laterKey], &value))
	return value
}

func TestAnUnknownFieldSurvivesAMergeAndChangesNoHash(t *testing.T) {
	for kind := KindImage; kind <= KindPins; kind++ {
		plain := Merge(Entry{}, randomEntry(rand.New(rand.NewPCG(1, 1)), kind))
		var later Entry
		require.NoError(t, cbor.Unmarshal(withLaterField(t, plain, "kept"), &later))

		assert.Equal(t, "kept", laterField(t, Merge(plain, later)), "kind %d", kind)
		assert.Equal(t, "kept", laterField(t, Merge(later, plain)), "kind %d", kind)
		assert.Equal(t, plain.Hashes(), later.Hashes(), "kind %d", kind)
		assert.False(t, plain.SameUnhashedFields(later), "kind %d", kind)
	}
}

func TestTheFirstSchemasHashLeavesOutAbsences(t *testing.T) {
	plain := Entry{Repo: "r", Image: &Image{Root: Item{Digest: d("root"), MediaType: manifestType}}}
	sparse := Merge(plain, Entry{Repo: "r", Image: &Image{Root: plain.Image.Root, Absences: []Absence{{Digest: d("child")}}}})
	assert.Equal(t, plain.Hashes()[SchemaFirst], sparse.Hashes()[SchemaFirst])
	assert.NotEqual(t, plain.Hashes()[SchemaAbsences], sparse.Hashes()[SchemaAbsences])
}
