package rpc

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
)

func TestRealSocketsKeepAliveAndDoNotLinger(t *testing.T) {
	listener, err := network.System{}.Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	dialed, err := network.System{}.Dial(t.Context(), listener.Addr().String(), nil)
	require.NoError(t, err)
	defer dialed.Close()
	accepted, err := listener.Accept()
	require.NoError(t, err)
	defer accepted.Close()
	setSocketOptions(accepted)

	raw, err := accepted.(*net.TCPConn).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) {
		linger, _ := unix.GetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER)
		keepAlive, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_KEEPALIVE)
		idleSeconds, _ := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_KEEPIDLE)
		assert.Equal(t, &unix.Linger{Onoff: 1}, linger)
		assert.Equal(t, 1, keepAlive)
		assert.Equal(t, 30, idleSeconds)
	}))
}
