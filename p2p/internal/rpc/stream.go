package rpc

import (
	"context"
	"io"
	"slices"
	"sync"
	"time"

	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/multiformats/go-multistream"
)

const (
	maxIdleStreams = 4
	// A caller reuses a stream for reuseWithin after its last call. The other side waits
	// for the longer closeAfter, so that it never closes a stream that is about to be used.
	reuseWithin = 10 * time.Second
	closeAfter  = 2 * reuseWithin
)

// Stream is one side of an exchange in a protocol other than that of calls.
type Stream interface {
	io.ReadWriter
	// CloseWrite tells the other side that nothing more will come.
	CloseWrite() error
}

// stream is an outbound stream. Its protocol is named together with its first bytes, which saves a round trip.
type stream struct {
	muxed      p2pnet.MuxedStream
	negotiated io.ReadWriter
	idleSince  time.Time
}

func openStream(ctx context.Context, c *connection, protocol string) (*stream, error) {
	muxed, err := c.session.OpenStream(ctx)
	if err != nil {
		return nil, err
	}
	return &stream{muxed: muxed, negotiated: multistream.NewMSSelect(muxed, protocol)}, nil
}

func (s *stream) Read(data []byte) (int, error)  { return s.negotiated.Read(data) }
func (s *stream) Write(data []byte) (int, error) { return s.negotiated.Write(data) }
func (s *stream) CloseWrite() error              { return s.muxed.CloseWrite() }
func (s *stream) reset()                         { _ = s.muxed.Reset() }

// streamPool keeps a connection's streams between calls, because opening one costs more than most calls do.
type streamPool struct {
	mu   sync.Mutex
	idle []*stream // the most recently used last
}

// take returns the most recently used stream, or nil.
func (p *streamPool) take() *stream {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.idle) - 1
	if last < 0 || time.Since(p.idle[last].idleSince) > reuseWithin {
		return nil
	}
	s := p.idle[last]
	p.idle = slices.Delete(p.idle, last, last+1)
	return s
}

func (p *streamPool) put(s *stream) {
	var oldest *stream
	s.idleSince = time.Now()
	p.mu.Lock()
	if len(p.idle) == maxIdleStreams {
		oldest = p.idle[0]
		p.idle = slices.Delete(p.idle, 0, 1)
	}
	p.idle = append(p.idle, s)
	p.mu.Unlock()
	if oldest != nil {
		oldest.reset()
	}
}

// takeExpired removes the streams that are too old to be used again. The caller resets them.
func (p *streamPool) takeExpired() (expired []*stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.idle) > 0 && time.Since(p.idle[0].idleSince) > reuseWithin {
		expired = append(expired, p.idle[0])
		p.idle = slices.Delete(p.idle, 0, 1)
	}
	return expired
}
