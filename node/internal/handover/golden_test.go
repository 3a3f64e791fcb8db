//go:build linux

package handover

import (
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
)

func TestGoldenMessages(t *testing.T) {
	// The released kind of socket is spelled out, so that a change of it fails here.
	path := filepath.Join(t.TempDir(), "s")
	listener, err := net.ListenUnix("unixpacket", &net.UnixAddr{Name: path, Net: "unixpacket"})
	require.NoError(t, err)
	defer listener.Close()
	today, err := dial(t.Context(), path, kindTake)
	require.NoError(t, err)
	defer today.Close()
	release, err := listener.AcceptUnix()
	require.NoError(t, err)
	defer release.Close()

	// exchange compares what was just sent with the released bytes, and sends those back with the same descriptors.
	exchange := func(name string, want kind) []*gate {
		text, control := make([]byte, 4096), make([]byte, 4096)
		size, controlSize, _, _, err := release.ReadMsgUnix(text, control)
		require.NoError(t, err)
		for _, file := range receivedFiles(control[:controlSize]) {
			defer file.Close()
		}
		_, _, err = release.WriteMsgUnix([]byte(golden.Equal(t, name, string(text[:size]))), control[:controlSize], nil)
		require.NoError(t, err)
		got, gates, err := receive(t.Context(), today, time.Minute)
		require.NoError(t, err)
		assert.Equal(t, want, got)
		return gates
	}
	exchange("take", kindTake)
	require.NoError(t, send(today, kindServing, nil))
	exchange("serving", kindServing)
	require.NoError(t, send(today, kindWait, nil))
	exchange("wait", kindWait)

	port, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	offered := newGate("pulls 127.0.0.1:7439", port)
	defer offered.Close()
	require.NoError(t, send(today, kindOffer, []*gate{offered}))
	gates := exchange("offer", kindOffer)
	defer closeAll(gates)
	require.Len(t, gates, 1)
	assert.Equal(t, offered.key, gates[0].key)
	assert.Equal(t, port.Addr().String(), gates[0].Addr().String())
}
