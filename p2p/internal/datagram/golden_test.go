package datagram

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenPacket(t *testing.T) {
	golden.CBOR(t, "part", part{From: []byte("peer"), ID: 7, Kind: kindResponse, Number: 1, Last: 2, Data: []byte("hi")})
	golden.CBOR(t, "kinds", []kind{kindRequest, kindResponse, kindPending, kindBusy, kindNeedsConnection})

	caller, server := newPair(t)
	packet := golden.Read(t, "packet", func() (written []byte) {
		caller.copies = func(sent []byte) int {
			written = sent
			return 0
		}
		caller.send(remote{id: server.self}, 7, kindRequest, []byte("hi"))
		return written
	})
	opened, ok := server.open(packet)
	require.True(t, ok)
	assert.Equal(t, part{From: []byte(caller.self), ID: 7, Data: []byte("hi")}, opened)
}
