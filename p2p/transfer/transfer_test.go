package transfer

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

func FuzzRequest(f *testing.F) {
	request := Request{
		Scope: "[::1]:5000", Digest: "sha256:ab", Offset: 7, End: 9, Background: true,
		Ticket: wave.Ticket{Zone: 2, Start: -5, Peer: "ip-1.eu.internal"},
	}
	parsed, err := parseRequest(request.query(), request.byteRange())
	require.NoError(f, err)
	require.Equal(f, request, parsed)
	f.Add(request.query(), request.byteRange())
	f.Add("ticket=..", "bytes=-1-")
	f.Add(request.query(), "bytes=7-")
	f.Add(request.query(), "bytes=0-9223372036854775807")
	f.Fuzz(func(t *testing.T, query, byteRange string) {
		request, err := parseRequest(query, byteRange)
		if err != nil {
			return
		}
		require.GreaterOrEqual(t, request.Offset, int64(0))
		require.True(t, request.End == 0 || request.End > request.Offset)
		again, err := parseRequest(request.query(), request.byteRange())
		require.NoError(t, err)
		require.Equal(t, request, again)
	})
}
