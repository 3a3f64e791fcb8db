package golden

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// observed notes failures in place of failing the test.
type observed struct {
	testing.TB
	failed bool
}

func (o *observed) Errorf(string, ...any) { o.failed = true }

func fails(t *testing.T, check func(t testing.TB)) bool {
	o := &observed{TB: t}
	check(o)
	return o.failed
}

func TestAChangeFailsAndIsNeverRecordedOver(t *testing.T) {
	type released struct{ Size int }
	type renamed struct {
		Length int `cbor:"Size"`
		Added  int `cbor:"Added,omitempty"`
	}
	type rekeyed struct {
		Size int `cbor:"size"`
	}
	writing := func(text string) func(string) {
		return func(dir string) { require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o600)) }
	}
	t.Chdir(t.TempDir())
	t.Setenv(recordVariable, "1")
	CBOR(t, "message", released{Size: 1})
	Equal(t, "text", "old")
	EqualDirectory(t, "directory", writing("old"))
	assert.True(t, fails(t, func(t testing.TB) { Equal(t, "text", "new") }))
	assert.True(t, fails(t, func(t testing.TB) { EqualDirectory(t, "directory", writing("new")) }))

	t.Setenv(recordVariable, "")
	CBOR(t, "message", renamed{Length: 1})
	assert.True(t, fails(t, func(t testing.TB) { CBOR(t, "message", rekeyed{Size: 1}) }))
	assert.True(t, fails(t, func(t testing.TB) { CBOR(t, "message", released{Size: 1}) }), "it has no tag")
}

func TestUntaggedFieldsAreFoundAtAnyDepth(t *testing.T) {
	type leaf struct {
		Bare     int
		Optional int       `cbor:",omitempty"`
		JSON     time.Time `json:"json"`
		Skipped  int       `cbor:"-"`
	}
	type row struct {
		_    struct{} `cbor:",toarray"`
		Leaf *leaf
	}
	type root struct {
		Rows map[string][]row `cbor:"1,keyasint"`
		Next *root            `cbor:"2,keyasint"`
	}
	assert.Equal(t, []string{"golden.leaf.Bare", "golden.leaf.Optional"}, untagged(reflect.TypeFor[root](), map[reflect.Type]bool{}))
}
