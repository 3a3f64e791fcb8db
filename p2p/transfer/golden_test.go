package transfer

import (
	"bufio"
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/golden"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
	"github.com/kuik-mesh/kuik-mesh/p2p/wave"
)

// goldenContent has one blob, and records what it was last asked for.
type goldenContent struct {
	refusal error
	asked   chan Request
}

const goldenBlob = "0123456789"

func (c goldenContent) Source(_ context.Context, request Request) (Source, error) {
	c.asked <- request
	return c, c.refusal
}

func (goldenContent) About() About {
	return About{Size: int64(len(goldenBlob)), Label: "private [::1]:5000/team/app", Complete: true}
}

func (goldenContent) Next(_ context.Context, offset int64) ([]byte, error) {
	return []byte(goldenBlob[offset:]), nil
}
func (goldenContent) Close() {}

func goldenMesh(t *testing.T) (*mesh.Mesh, mesh.Member) {
	t.Helper()
	ring, err := secret.Parse([]byte("0123456789abcdef0123456789abcdef"))
	require.NoError(t, err)
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	m, err := mesh.New(mesh.Config{Name: "a", Listen: "127.0.0.1:0", Key: key, Ring: ring, Log: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { m.Close(false) })
	member := m.View().Member("a")
	member.Boot = 1 // it is part of the Host header
	return m, member
}

// relayGolden stands between a client and a server, and gives each the released form of what the other sent.
func relayGolden(t *testing.T, name string, relay *mesh.Mesh, server mesh.Member) {
	t.Helper()
	raw, err := relay.BlobListener().Accept()
	require.NoError(t, err)
	toClient := tls.Server(raw, relay.TLS(nil))
	defer toClient.Close()
	var sent bytes.Buffer
	request, err := http.ReadRequest(bufio.NewReader(io.TeeReader(toClient, &sent)))
	require.NoError(t, err)

	toServer, err := (&tls.Dialer{Config: relay.TLS(&server)}).DialContext(t.Context(), "tcp", server.BlobAddress.String())
	require.NoError(t, err)
	defer toServer.Close()
	_, err = io.WriteString(toServer, golden.Equal(t, name+"-request", sent.String()))
	require.NoError(t, err)
	response, err := http.ReadResponse(bufio.NewReader(toServer), request)
	require.NoError(t, err)
	response.Header.Del("Date")
	dump, err := httputil.DumpResponse(response, true)
	require.NoError(t, err)
	_, err = io.WriteString(toClient, golden.Equal(t, name+"-response", string(dump)))
	require.NoError(t, err)
}

func TestGoldenTransfers(t *testing.T) {
	for _, exchange := range []struct {
		name    string
		offset  int64
		refusal error
	}{
		{name: "range", offset: 4},
		{name: "end", offset: int64(len(goldenBlob))},
		{name: "absent", refusal: ErrAbsent},
		{name: "out-of-turn", refusal: ErrOutOfTurn},
	} {
		t.Run(exchange.name, func(t *testing.T) {
			relay, relayMember := goldenMesh(t)
			server, serverMember := goldenMesh(t)
			content := goldenContent{refusal: exchange.refusal, asked: make(chan Request, 1)}
			defer Serve(server, content, slog.New(slog.DiscardHandler)).Close()
			client := NewClient(server)
			defer client.CloseIdle()
			request := Request{
				Scope: "[::1]:5000", Digest: "sha256:ab", Offset: exchange.offset, Background: true,
				Ticket: wave.Ticket{Zone: 2, Start: 1_700_000_000_000_000_001, Peer: "ip-1.eu.internal"},
			}

			var reading sync.WaitGroup
			defer reading.Wait()
			reading.Go(func() {
				about, body, err := client.Open(t.Context(), relayMember, request)
				assert.Equal(t, exchange.refusal, err)
				if err != nil {
					return
				}
				defer body.Close()
				data, err := io.ReadAll(body)
				assert.NoError(t, err)
				assert.Equal(t, content.About(), about)
				assert.Equal(t, goldenBlob[exchange.offset:], string(data))
			})
			relayGolden(t, exchange.name, relay, serverMember)
			require.Len(t, content.asked, 1)
			assert.Equal(t, request, <-content.asked)
		})
	}
}
