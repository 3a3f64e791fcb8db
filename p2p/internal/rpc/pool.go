package rpc

import (
	"sync"
	"time"

	p2pnet "github.com/libp2p/go-libp2p/core/network"
	"github.com/libp2p/go-libp2p/core/peer"
)

const (
	maxIdleStreams = 4
	// A caller reuses a stream for reuseWithin after its last call. The other side waits
	// for the longer closeAfter, so that it never closes a stream that is about to be used.
	reuseWithin = 10 * time.Second
	closeAfter  = 2 * reuseWithin
)

type idleStream struct {
	stream p2pnet.Stream
	since  time.Time
}

// streamPool keeps streams between calls, because opening one costs more than most calls do.
type streamPool struct {
	mu   sync.Mutex
	idle map[peer.ID][]idleStream
}

// take returns the most recently used stream to a peer, or nil.
func (p *streamPool) take(id peer.ID) p2pnet.Stream {
	p.mu.Lock()
	defer p.mu.Unlock()
	idle := p.idle[id]
	if len(idle) == 0 || time.Since(idle[len(idle)-1].since) > reuseWithin {
		return nil
	}
	p.idle[id] = idle[:len(idle)-1]
	return idle[len(idle)-1].stream
}

func (p *streamPool) put(id peer.ID, stream p2pnet.Stream) {
	var oldest p2pnet.Stream
	p.mu.Lock()
	if len(p.idle[id]) == maxIdleStreams {
		oldest = p.idle[id][0].stream
		p.idle[id] = p.idle[id][1:]
	}
	p.idle[id] = append(p.idle[id], idleStream{stream, time.Now()})
	p.mu.Unlock()
	if oldest != nil {
		_ = oldest.Reset()
	}
}

// drop resets all idle streams to each peer that matches.
func (p *streamPool) drop(matches func(id peer.ID, lastUsed time.Time) bool) {
	var dropped []idleStream
	p.mu.Lock()
	for id, idle := range p.idle {
		if len(idle) == 0 || matches(id, idle[len(idle)-1].since) {
			dropped = append(dropped, idle...)
			delete(p.idle, id)
		}
	}
	p.mu.Unlock()
	for _, idle := range dropped {
		_ = idle.stream.Reset()
	}
}

// CloseIdleStreams resets the streams that have been unused for too long to be used again.
func (e *Endpoint) CloseIdleStreams() {
	e.streams.drop(func(_ peer.ID, lastUsed time.Time) bool { return time.Since(lastUsed) > reuseWithin })
}
