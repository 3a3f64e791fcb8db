package secret_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

func TestGoldenKeys(t *testing.T) {
	ring, err := secret.Parse([]byte("0123456789abcdef0123456789abcdef\nan older secret, with spaces and ünïcödé\n"))
	require.NoError(t, err)
	golden.Equal(t, "keys", fmt.Sprintf("%x\n", ring.Keys("some use v1")))
}
