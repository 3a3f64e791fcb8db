package membership

import (
	"bytes"
	"crypto/ed25519"
	"fmt"
	"testing"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func goldenMeta() Meta {
	key := ed25519.NewKeyFromSeed(bytes.Repeat([]byte{7}, ed25519.SeedSize))
	return Meta{
		Protocol: 1, Key: key.Public().(ed25519.PublicKey), Boot: 1_700_000_000_000_000_001, Zone: "eu-west-1a", Platform: "linux/arm64",
		CallPort: 7441, BlobPort: 7442, Capacity: 20 << 30, Room: 3 << 30, Draining: true, Leaving: true, Durable: true,
	}
}

func TestGoldenGossip(t *testing.T) {
	assert.Equal(t, golden.CBOR(t, "meta", goldenMeta()), goldenMeta().Encode())
}

func TestTheFirstReleaseHasVersionOneAndNoCapabilities(t *testing.T) {
	meta, err := DecodeMeta(golden.CBOR(t, "meta", goldenMeta()), Versions{Min: OldestProtocol, Max: NewestProtocol})
	require.NoError(t, err)
	assert.Equal(t, Versions{Min: 1, Max: 1}, meta.Versions())
	assert.Zero(t, meta.Capabilities)
}

// The first release ignores keys that it does not know, and wants exactly 1 under key 1.
func TestNegotiationOnlyAddsKeysToTheReleasedGossip(t *testing.T) {
	meta := goldenMeta()
	meta.SetVersions(Versions{Min: OldestProtocol, Max: 2})
	meta.Capabilities = both
	var released, negotiating map[int]cbor.RawMessage
	require.NoError(t, cbor.Unmarshal(golden.CBOR(t, "meta", goldenMeta()), &released))
	require.NoError(t, cbor.Unmarshal(golden.CBOR(t, "meta-negotiating", meta), &negotiating))
	assert.Subset(t, negotiating, released)

	state := exchangedState{Delays: delays{last: time.Minute}}
	assert.Equal(t, golden.CBOR(t, "exchanged-state", state), state.encode())
}

func TestGoldenClusterID(t *testing.T) {
	meta := goldenMeta()
	meta.Cluster = ClusterIDOf("paris")
	assert.Equal(t, meta.Cluster, DecodeCluster(golden.CBOR(t, "meta-cluster", meta)))
	assert.Zero(t, DecodeCluster(golden.CBOR(t, "meta", goldenMeta())))
}

func TestGoldenSupportForDatagrams(t *testing.T) {
	meta := goldenMeta()
	meta.Datagrams = true
	golden.CBOR(t, "meta-datagrams", meta)
}

func TestGoldenChecksum(t *testing.T) {
	l := New(Config{Name: "self"})
	meta := goldenMeta()
	meta.Leaving = false
	l.SetAlive("node-1", otherAddress, meta)
	l.SetAlive("node-2", otherAddress, Meta{Boot: 1})
	golden.Equal(t, "checksum", fmt.Sprintf("%x\n", l.Checksum()))
}
