package settings

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCaps(t *testing.T) {
	var store Store
	set := func(text string) error { return store.Set("endpoint: localhost:7439\nnamespaceCaps: " + text) }
	const overrides = `{ml: {bytes: 2e+12}, free: {copies: 0, bytes: "0"}, lab: {bytes: 20 GB}}`
	require.NoError(t, set(`{copies: 3, bytes: 1.5Gi, overrides: `+overrides+`}`))
	for _, bad := range []string{"lots", "-1", "10%", "9000000Pi"} {
		assert.ErrorContains(t, set("{bytes: "+bad+"}"), "a size such as 50Gi", bad)
	}
	for namespace, want := range map[string]Cap{
		"shop": {Replicas: 3, Bytes: 3 << 29}, "ml": {Replicas: 3, Bytes: 2e12}, "free": {}, "lab": {Replicas: 3, Bytes: 20e9},
	} {
		assert.Equal(t, want, store.Get().CapOf(namespace), namespace)
	}
}
