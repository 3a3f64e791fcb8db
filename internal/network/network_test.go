package network_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network"
	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
)

// onBoth runs a test on loopback and in memory, so that the two implementations keep one contract.
func onBoth(t *testing.T, test func(*testing.T, network.Network)) {
	t.Run("system", func(t *testing.T) { test(t, network.System{}) })
	t.Run("memory", func(t *testing.T) { test(t, memnet.New().AddHost("a", memnet.Link{})) })
}

func TestDialConnectsOnlyToPermittedAddresses(t *testing.T) {
	onBoth(t, func(t *testing.T, host network.Network) {
		listener, err := host.Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer listener.Close()
		address := listener.Addr().String()

		forbidden := errors.New("forbidden")
		_, err = host.Dial(t.Context(), address, func(resolved netip.AddrPort) error {
			assert.Equal(t, address, resolved.String())
			return forbidden
		})
		require.ErrorIs(t, err, forbidden)

		conn, err := host.Dial(t.Context(), address, nil)
		require.NoError(t, err)
		defer conn.Close()
		accepted, err := listener.Accept()
		require.NoError(t, err)
		defer accepted.Close()
		assert.Equal(t, conn.LocalAddr().String(), accepted.RemoteAddr().String(), "the forbidden dial connected")
	})
}

func TestAPortHasOneListener(t *testing.T) {
	onBoth(t, func(t *testing.T, host network.Network) {
		listener, err := host.Listen(t.Context(), "tcp", "127.0.0.1:0")
		require.NoError(t, err)
		_, err = host.Listen(t.Context(), "tcp", listener.Addr().String())
		require.ErrorIs(t, err, syscall.EADDRINUSE)
		require.NoError(t, listener.Close())
		_, err = listener.Accept()
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

func TestPacketsKeepTheirBoundariesAndNameTheirSender(t *testing.T) {
	onBoth(t, func(t *testing.T, host network.Network) {
		conn, err := host.ListenPacket(t.Context(), "udp", "127.0.0.1:0")
		require.NoError(t, err)
		for _, text := range []string{"one", "two"} {
			_, err := conn.WriteTo([]byte(text), conn.LocalAddr())
			require.NoError(t, err)
		}
		buffer := make([]byte, 100)
		n, from, err := conn.ReadFrom(buffer)
		require.NoError(t, err)
		assert.Equal(t, "one", string(buffer[:n]))
		assert.Equal(t, conn.LocalAddr().String(), from.String())
		require.NoError(t, conn.Close())
		_, _, err = conn.ReadFrom(buffer)
		require.ErrorIs(t, err, net.ErrClosed)
	})
}
