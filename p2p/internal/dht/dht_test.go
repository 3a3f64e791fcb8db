package dht

import (
	"fmt"
	"testing"

	"github.com/ipfs/go-datastore"
	"github.com/ipfs/go-datastore/query"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheStoreKeepsTheNewestProvidersOfAKeyOnceEach(t *testing.T) {
	store := newProviderStore()
	provider := func(i int) datastore.Key { return datastore.NewKey(fmt.Sprint("/providers/key/peer-", i)) }
	for i := range 2 * maxProvidersPerKey {
		require.NoError(t, store.Put(t.Context(), provider(i), []byte("first")))
		require.NoError(t, store.Put(t.Context(), provider(i), []byte("repeated")))
	}
	require.NoError(t, store.Delete(t.Context(), provider(maxProvidersPerKey)))

	results, err := store.Query(t.Context(), query.Query{Prefix: "/providers/key"})
	require.NoError(t, err)
	entries, err := results.Rest()
	require.NoError(t, err)
	require.Len(t, entries, maxProvidersPerKey-1)
	assert.Equal(t, query.Entry{Key: provider(maxProvidersPerKey + 1).String(), Value: []byte("repeated")}, entries[0])
}

func TestTheNewestKeysAreAnnouncedFirstAndTheOldestAreDropped(t *testing.T) {
	d := &DHT{wake: make(chan struct{}, 1)}
	for i := range maxPending + 1 {
		d.Announce(fmt.Sprint(i))
	}
	for i := maxPending; i > 0; i-- {
		key, _ := d.popPending()
		require.Equal(t, fmt.Sprint(i), key)
	}
	_, more := d.popPending()
	assert.False(t, more)
}
