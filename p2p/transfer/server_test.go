package transfer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
	"github.com/kuik-mesh/kuik-mesh/p2p/internal/meshtest"
	"github.com/kuik-mesh/kuik-mesh/p2p/mesh"
)

const (
	chunkSize = 128 << 10
	blobSize  = 16 * chunkSize
)

// blob is Content that has one blob, and counts its open Sources.
type blob struct {
	data []byte
	// beforeChunk, if set, can delay a chunk or fail it.
	beforeChunk func(ctx context.Context, offset int64) error
	open        atomic.Int32
}

func (b *blob) Source(context.Context, Request) (Source, error) {
	b.open.Add(1)
	return b, nil
}

func (b *blob) About() About { return About{Size: blobSize} }
func (b *blob) Close()       { b.open.Add(-1) }

func (b *blob) Next(ctx context.Context, offset int64) ([]byte, error) {
	if b.beforeChunk != nil {
		if err := b.beforeChunk(ctx, offset); err != nil {
			return nil, err
		}
	}
	return b.data[offset:min(offset+chunkSize, blobSize)], nil
}

// pair is a parent that serves a blob, and a child with a client.
type pair struct {
	network       *memnet.Network
	parent, child *meshtest.Peer
	blob          *blob
	server        *Server
	client        *Client
}

func runPair(t *testing.T, test func(*testing.T, *pair)) {
	meshtest.Run(t, func(t *testing.T, c *meshtest.Cluster) {
		p := &pair{network: c.Network, parent: c.Add("parent"), child: c.Add("child"), blob: &blob{data: make([]byte, blobSize)}}
		_, _ = rand.NewChaCha8([32]byte{}).Read(p.blob.data)
		c.AwaitMesh(time.Minute, c.Peers...)
		p.server = Serve(p.parent.Mesh, p.blob, slog.New(slog.DiscardHandler))
		p.client = NewClient(p.child.Mesh)
		defer func() {
			p.client.CloseIdle()
			p.server.Close()
		}()
		test(t, p)
	})
}

func (p *pair) member() mesh.Member { return p.child.View().Member("parent") }

func (p *pair) open(t *testing.T) io.ReadCloser {
	t.Helper()
	_, body, err := p.client.Open(t.Context(), p.member(), Request{})
	require.NoError(t, err)
	return body
}

func (p *pair) read(t *testing.T, from mesh.Member, offset int64) ([]byte, error) {
	_, body, err := p.client.Open(t.Context(), from, Request{Offset: offset})
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func TestTransfersResumeAtAnyOffsetOnOneConnection(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		var payload float64
		for _, offset := range []int64{0, 1, chunkSize, blobSize - 1, blobSize} {
			got, err := p.read(t, p.member(), offset)
			require.NoError(t, err)
			assert.True(t, bytes.Equal(p.blob.data[offset:], got), "from offset %d", offset)
			payload += float64(len(got))
		}
		stats := p.parent.Host.Stats(meshtest.BlobPort)
		assert.Equal(t, 1, stats.Accepted)
		assert.InEpsilon(t, payload, stats.BytesSent, 0.01, "TLS and HTTP add under 1%")

		_, err := p.read(t, p.member(), blobSize+1)
		require.ErrorContains(t, err, "416")
	})
}

func TestBoundedRangesShareOneConnection(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		for _, request := range []Request{
			{End: 1}, {Offset: 5, End: chunkSize + 7}, {Offset: chunkSize, End: 2 * chunkSize},
			{Offset: blobSize - 1, End: blobSize}, {Offset: blobSize - 9, End: 2 * blobSize}, {Offset: blobSize, End: blobSize + 1},
		} {
			p.blob.beforeChunk = func(_ context.Context, offset int64) error {
				assert.Less(t, offset, request.End, "the parent does not wait for bytes past the range")
				return nil
			}
			about, body, err := p.client.Open(t.Context(), p.member(), request)
			require.NoError(t, err)
			got, err := io.ReadAll(body)
			require.NoError(t, err)
			require.NoError(t, body.Close())
			assert.EqualValues(t, blobSize, about.Size)
			assert.True(t, bytes.Equal(p.blob.data[request.Offset:min(request.End, blobSize)], got), "%+v", request)
		}
		assert.Equal(t, 1, p.parent.Host.Stats(meshtest.BlobPort).Accepted)

		_, _, err := p.client.Open(t.Context(), p.member(), Request{Offset: 4, End: 4})
		require.ErrorContains(t, err, "the range is empty")
	})
}

func TestEachChunkIsSentAsSoonAsTheParentHasIt(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		p.blob.beforeChunk = func(context.Context, int64) error {
			time.Sleep(time.Minute * 2) // longer than any timeout of the transfer
			return nil
		}
		start := time.Now()
		body := p.open(t)
		defer body.Close()
		for chunk := range blobSize / chunkSize {
			assert.WithinDuration(t, start.Add(time.Duration(chunk)*2*time.Minute), time.Now(), 10*time.Millisecond)
			_, err := io.CopyN(io.Discard, body, chunkSize)
			require.NoError(t, err)
		}
	})
}

func TestAFailedSourceIsAnErrorAndNotAShortBlob(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		p.blob.beforeChunk = func(_ context.Context, offset int64) error {
			if offset > 0 {
				return errors.New("the download failed")
			}
			return nil
		}
		got, err := p.read(t, p.member(), 0)
		require.ErrorIs(t, err, io.ErrUnexpectedEOF)
		assert.Len(t, got, chunkSize)
	})
}

func TestAChildThatStopsReadingIsDisconnected(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		defer p.open(t).Close()
		time.Sleep(writeTimeout - time.Second)
		assert.EqualValues(t, 1, p.blob.open.Load())
		time.Sleep(2 * time.Second)
		assert.Zero(t, p.blob.open.Load())
	})
}

func TestCloseEndsAnUploadThatIsBlockedInAWrite(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		defer p.open(t).Close()
		time.Sleep(time.Second)
		start := time.Now()
		p.server.Close()
		assert.Zero(t, time.Since(start))
		assert.Zero(t, p.blob.open.Load())
	})
}

func TestUploadsAreBoundedAndEndWithTheirChildren(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		p.blob.beforeChunk = func(ctx context.Context, _ int64) error {
			<-ctx.Done()
			return ctx.Err()
		}
		for range maxUploads - 1 {
			defer p.open(t).Close()
		}
		last := p.open(t)
		_, err := p.read(t, p.member(), blobSize)
		require.ErrorContains(t, err, "limit of 256 uploads")
		require.ErrorIs(t, err, mesh.ErrBusy)

		require.NoError(t, last.Close())
		time.Sleep(time.Second)
		_, err = p.read(t, p.member(), blobSize)
		require.NoError(t, err)
	})
}

func TestRetiringASecretAlsoEndsOpenConnections(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		_, err := p.read(t, p.member(), 0)
		require.NoError(t, err)
		require.NoError(t, p.parent.SetRing(meshtest.Ring(t, "y")))
		_, err = p.read(t, p.member(), 0)
		require.ErrorContains(t, err, "does not have this mesh's secret")
	})
}

func TestOnlyTheExpectedCompatiblePeerIsRead(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		incompatible := p.member()
		incompatible.State = mesh.Incompatible
		_, err := p.read(t, incompatible, 0)
		require.ErrorIs(t, err, mesh.ErrIncompatible)
		assert.Zero(t, p.parent.Host.Stats(meshtest.BlobPort))

		replaced := p.member()
		replaced.Key = p.child.View().Member("child").Key
		_, err = p.read(t, replaced, 0)
		require.ErrorContains(t, err, "another peer now has this address")
	})
}

func TestADialWithoutAResponseTimesOut(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		p.network.Block(memnet.Rule{Port: meshtest.BlobPort})
		start := time.Now()
		_, err := p.read(t, p.member(), 0)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		assert.Equal(t, dialTimeout, time.Since(start))
	})
}

func TestAResponseOfTheWrongLengthIsRefused(t *testing.T) {
	response := &http.Response{
		StatusCode: http.StatusPartialContent, ContentLength: 10,
		Header: http.Header{sizeHeader: {"10"}}, Body: io.NopCloser(strings.NewReader("0123456789")),
	}
	_, err := describe(response, Request{})
	require.NoError(t, err)
	_, err = describe(response, Request{Offset: 4})
	require.ErrorContains(t, err, "malformed headers")
	_, err = describe(response, Request{End: 4})
	require.ErrorContains(t, err, "malformed headers")
}

func TestWithManyConnectionsNoneIsKeptAndAtTheLimitChildrenWait(t *testing.T) {
	runPair(t, func(t *testing.T, p *pair) {
		hold := func(count int) {
			for range count {
				conn, err := p.child.DialBlobs(t.Context(), p.member())
				require.NoError(t, err)
				time.AfterFunc(3*time.Second, func() { _ = conn.Close() })
			}
		}
		start := time.Now()
		hold(maxKept)
		_, err := p.read(t, p.member(), blobSize)
		require.NoError(t, err)
		time.Sleep(10 * time.Millisecond)
		assert.Equal(t, maxKept, p.parent.Host.Stats(meshtest.BlobPort).Open)

		hold(maxConnections - maxKept)
		_, err = p.read(t, p.member(), blobSize)
		require.NoError(t, err)
		assert.Greater(t, time.Since(start), 3*time.Second)
	})
}
