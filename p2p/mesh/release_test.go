package mesh

import (
	"bytes"
	"testing"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestTheFirstReleaseHasVersionOneAndNoCapabilities(t *testing.T) {
	about, err := decodeMeta(golden.CBOR(t, "meta", goldenMeta()), Versions{Min: oldestProtocol, Max: newestProtocol})
	require.NoError(t, err)
	assert.Equal(t, Versions{Min: 1, Max: 1}, about.versions())
	assert.Zero(t, about.Capabilities)
}

// The first release ignores keys that it does not know, and wants exactly 1 under key 1.
func TestNegotiationOnlyAddsKeysToTheReleasedGossip(t *testing.T) {
	about := goldenMeta().speaking(Versions{Min: oldestProtocol, Max: 2})
	about.Capabilities = both
	var released, negotiating map[int]cbor.RawMessage
	require.NoError(t, cbor.Unmarshal(golden.CBOR(t, "meta", goldenMeta()), &released))
	require.NoError(t, cbor.Unmarshal(golden.CBOR(t, "meta-negotiating", about), &negotiating))
	assert.Subset(t, negotiating, released)

	state := exchangedState{Delays: delays{last: time.Minute}}
	assert.Equal(t, golden.CBOR(t, "exchanged-state", state), state.encode())
}

func TestTheFirstReleasesAnswerToAnUnknownCallIsRecognised(t *testing.T) {
	frame, err := encodeFrame(envelope{Error: unknownCall("future").Error()})
	require.NoError(t, err)
	reply, err := readFrame(bytes.NewReader(golden.Equal(t, "frame-unknown-call", frame)))
	require.NoError(t, err)
	require.ErrorIs(t, remoteError("future", reply.Error), ErrUnknownCall)
}
