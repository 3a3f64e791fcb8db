package memnet

import (
	"bytes"
	"io"
	"net"
	"os"
	"syscall"
	"time"
)

const (
	// window is how many bytes may be in flight or unread before a write waits.
	// It also limits one stream to a window for each one-way latency.
	window = 256 << 10
	// maxSegment is the unit in which streams take turns on a link.
	maxSegment = 32 << 10
	// smallMessage is the most that an otherwise idle stream may send ahead of the link's queue.
	smallMessage = 4 << 10
	// A write of up to alertSize bytes may use a second window, so that the alert which closes a TLS connection
	// does not wait. yamux holds a mutex while it closes, and a wait for that mutex would stop the fake clock.
	alertSize = 24
)

// segment is some bytes of a stream or, without data, its end.
type segment struct {
	data    []byte
	arrival time.Time
}

// pipe is one direction of a connection. Nothing moves its segments: each gets
// a time of arrival when it is sent, and the reader waits for that time.
type pipe struct {
	route route

	mu       monitor
	segments []segment
	// unsent counts the segments at the end that the firewall has held back. They have no time of arrival yet.
	unsent      int
	buffered    int
	lastArrival time.Time
	// writing keeps concurrent writes from interleaving while one waits for the window.
	writing     bool
	writeClosed bool
	// resetAt is set once the reader has closed, to when the writer can know of it.
	resetAt                     time.Time
	readDeadline, writeDeadline time.Time
}

func (p *pipe) firewall() *firewall { return p.route.from.host.network.firewall.Load() }

// enqueue adds a segment and sends it if it can. The caller holds mu.
func (p *pipe) enqueue(data []byte) {
	p.segments = append(p.segments, segment{data: data})
	p.unsent++
	p.buffered += len(data)
	p.send(p.firewall())
	p.mu.broadcast()
}

// send puts the unsent segments on the links, if the firewall allows it. The caller holds mu.
func (p *pipe) send(firewall *firewall) {
	if p.unsent == 0 || !firewall.allowsStream(p.route) {
		return
	}
	for ; p.unsent > 0; p.unsent-- {
		next := &p.segments[len(p.segments)-p.unsent]
		priority := next.data == nil || len(next.data) <= smallMessage && !p.lastArrival.After(time.Now())
		next.arrival = later(p.lastArrival, p.route.carry(len(next.data), priority))
		p.lastArrival = next.arrival
	}
}

func (p *pipe) write(data []byte) (written int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.writing {
		p.mu.wait(nil) // the other write has the same deadline
	}
	p.writing = true
	defer func() {
		p.writing = false
		p.mu.broadcast()
	}()
	limit := window
	if len(data) <= alertSize {
		limit += window
	}
	for {
		firewall := p.firewall()
		var resetAt time.Time
		if !p.resetAt.IsZero() && firewall.allowsStream(p.route) {
			resetAt = p.resetAt
		}
		switch {
		case p.writeClosed || reached(resetAt):
			return written, syscall.EPIPE
		case reached(p.writeDeadline):
			return written, os.ErrDeadlineExceeded
		case p.buffered >= limit:
			p.mu.wait(firewall.replaced, p.writeDeadline, resetAt)
			continue
		}
		size := min(len(data)-written, maxSegment)
		if size > 0 {
			p.enqueue(bytes.Clone(data[written : written+size]))
			written += size
		}
		if written == len(data) {
			return written, nil
		}
	}
}

func (p *pipe) read(buffer []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		firewall := p.firewall()
		p.send(firewall)
		switch {
		case !p.resetAt.IsZero():
			return 0, net.ErrClosed
		case reached(p.readDeadline):
			return 0, os.ErrDeadlineExceeded
		case len(buffer) == 0:
			return 0, nil
		case len(p.segments) == 0:
			p.mu.wait(nil, p.readDeadline)
		case !reached(p.segments[0].arrival):
			p.mu.wait(firewall.replaced, p.readDeadline, p.segments[0].arrival)
		case p.segments[0].data == nil:
			return 0, io.EOF
		default:
			return p.consume(buffer), nil
		}
	}
}

// consume moves bytes that have arrived to buffer. The caller holds mu.
func (p *pipe) consume(buffer []byte) (n int) {
	for n < len(buffer) && len(p.segments) > 0 && p.segments[0].data != nil && reached(p.segments[0].arrival) {
		head := &p.segments[0]
		copied := copy(buffer[n:], head.data)
		n += copied
		head.data = head.data[copied:]
		if len(head.data) == 0 {
			head.data = nil // lets the collector free it
			p.segments = p.segments[1:]
		}
	}
	p.buffered -= n
	p.mu.broadcast()
	return n
}

func (p *pipe) closeWrite() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.writeClosed {
		p.writeClosed = true
		p.enqueue(nil)
	}
}

func (p *pipe) closeRead() {
	p.mu.update(func() {
		p.resetAt = time.Now().Add(p.route.latency())
		p.segments = nil
		p.unsent = 0
	})
}
