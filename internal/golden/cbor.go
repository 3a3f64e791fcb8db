package golden

import (
	"cmp"
	"encoding/hex"
	"reflect"
	"strings"
	"testing"

	"github.com/fxamacker/cbor/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// CBOR checks that value encodes to a golden file, that the file decodes to value, and that
// renaming a field of T would change neither. It returns the file.
func CBOR[T any](t testing.TB, name string, value T) []byte {
	t.Helper()
	encoded, err := cbor.Marshal(value)
	require.NoError(t, err)
	released := Read(t, name, func() []byte { return encoded })
	assert.Equal(t, notation(t, released), notation(t, encoded), changed, name)

	var decoded T
	require.NoError(t, cbor.Unmarshal(released, &decoded), name)
	assert.Equal(t, value, decoded, "%s as released no longer decodes to the same value", name)

	if !recording() { // the first release, which records, has few tags
		assert.Empty(t, untagged(reflect.TypeFor[T](), map[reflect.Type]bool{}), "give these fields of %s a key in a cbor tag", name)
	}
	return released
}

// Call checks the request and the reply of a call between peers. Spell out the type arguments as
// the call's mesh.Method does: that is how internal/layout knows that every call has been checked.
func Call[Request, Reply any](t testing.TB, method string, request Request, reply Reply) {
	t.Helper()
	CBOR(t, method+".request", request)
	CBOR(t, method+".reply", reply)
}

// notation shows CBOR as text for a readable difference, followed by the bytes, which say more.
func notation(t testing.TB, data []byte) string {
	t.Helper()
	text, err := cbor.Diagnose(data)
	require.NoError(t, err)
	return strings.ReplaceAll(text, ", ", ",\n") + "\n" + hex.Dump(data)
}

// untagged lists the fields within a type that would be encoded under their Go names.
func untagged(typ reflect.Type, seen map[reflect.Type]bool) []string {
	if seen[typ] {
		return nil
	}
	seen[typ] = true
	switch typ.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return untagged(typ.Elem(), seen)
	case reflect.Map:
		return append(untagged(typ.Key(), seen), untagged(typ.Elem(), seen)...)
	case reflect.Struct:
		return untaggedFields(typ, seen)
	default:
		return nil
	}
}

func untaggedFields(typ reflect.Type, seen map[reflect.Type]bool) []string {
	options, _ := typ.FieldByName("_")
	byPosition := strings.Contains(options.Tag.Get("cbor"), ",toarray")
	var found []string
	for i := range typ.NumField() {
		field := typ.Field(i)
		// The encoder falls back on the json tag.
		tag := cmp.Or(field.Tag.Get("cbor"), field.Tag.Get("json"))
		if tag == "-" || !field.IsExported() && !field.Anonymous {
			continue
		}
		key, _, _ := strings.Cut(tag, ",")
		flattened := field.Anonymous && field.Type.Kind() == reflect.Struct
		if key == "" && !byPosition && !flattened {
			found = append(found, typ.String()+"."+field.Name)
		}
		found = append(found, untagged(field.Type, seen)...)
	}
	return found
}
