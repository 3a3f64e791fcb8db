package rpc

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenFrames(t *testing.T) {
	for name, message := range map[string]envelope{
		"frame-request": {Method: "echo", Body: []byte("\x62hi")},
		"frame-reply":   {Body: []byte("\x64a hi")},
		"frame-error":   {Error: "as asked"},
	} {
		frame, err := encodeFrame(message)
		require.NoError(t, err)
		decoded, err := readFrame(bytes.NewReader(golden.Equal(t, name, frame)))
		require.NoError(t, err)
		assert.Equal(t, message, decoded)
	}
	golden.CBOR(t, "envelope", envelope{Method: "echo", Error: "as asked", Body: []byte("\x62hi")})
	golden.CBOR(t, "envelope-with-id", envelope{Method: "echo", ID: 7})

	e := &Endpoint{handlers: map[string]Handler{}, calls: make(semaphore, 1)}
	e.Handle("echo", func(context.Context, peer.ID, []byte) ([]byte, error) { return []byte("\x64a hi"), nil })
	e.Handle("fail", func(context.Context, peer.ID, []byte) ([]byte, error) { return nil, errors.New("as asked") })
	golden.Equal(t, "frame-reply", e.serve(t.Context(), "", envelope{Method: "echo"}))
	golden.Equal(t, "frame-error", e.serve(t.Context(), "", envelope{Method: "fail"}))
	golden.Equal(t, "frame-unknown-call", e.serve(t.Context(), "", envelope{Method: "future"}))
	require.True(t, e.calls.tryAcquire())
	golden.Equal(t, "frame-busy", e.serve(t.Context(), "", envelope{Method: "echo"}))
}

func TestTheFirstReleasesResponseToAnUnknownCallIsRecognised(t *testing.T) {
	frame, err := encodeFrame(envelope{Error: unknownCall("future").Error()})
	require.NoError(t, err)
	reply, err := readFrame(bytes.NewReader(golden.Equal(t, "frame-unknown-call", frame)))
	require.NoError(t, err)
	require.ErrorIs(t, remoteError("future", reply.Error), ErrUnknownCall)
}
