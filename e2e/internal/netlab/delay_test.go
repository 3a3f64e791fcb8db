//go:build e2e

package netlab

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAHandshakeBetweenDelayedHostsTakesBothDelays(t *testing.T) {
	const delay = 50 * time.Millisecond
	network, err := New()
	require.NoError(t, err)
	defer network.Close()
	hosts, err := network.AddMany(2, 0)
	require.NoError(t, err)
	for _, host := range hosts {
		stop, err := network.Delay(host, delay)
		require.NoError(t, err)
		defer stop()
	}
	listener, err := hosts[0].Listen()
	require.NoError(t, err)
	defer listener.Close()

	for range 2 { // the first also waits for ARP
		began := time.Now()
		conn, err := hosts[1].DialContext(t.Context(), "tcp", listener.Addr().String())
		require.NoError(t, err)
		conn.Close()
		assert.GreaterOrEqual(t, time.Since(began), 2*delay)
	}
}
