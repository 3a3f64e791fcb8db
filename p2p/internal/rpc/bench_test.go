package rpc

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// BenchmarkLaterCall counts both ends of a call on an open connection.
func BenchmarkLaterCall(b *testing.B) {
	server, callers := startPeers(b, 1, func(*limits) {})
	for b.Loop() {
		require.NoError(b, callers[0].call(server, 0))
	}
}
