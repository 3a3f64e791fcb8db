package gossip

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// streamTimeout is for a stream that carries little. Each byte adds timePerByte, up to maxExtraTime,
	// so that the timeout of an exchange of member lists grows with the mesh, and that of a ping does not.
	streamTimeout = 3 * time.Second
	timePerByte   = 5 * time.Microsecond
	maxExtraTime  = 15 * time.Second

	// An exchange takes several times the size of the member list in memory. Of those that others start, exchangesAtOnce
	// run, and maxWaiting more wait for up to maxWait without being read. The rest are closed, and their peers try again.
	exchangesAtOnce = 4
	maxWaiting      = 64
	maxWait         = 2 * time.Second

	// An encrypted stream starts with a byte for its type, and four for the length of its message.
	streamHeaderSize = 5
	// A ping has about 105 bytes besides the names of both peers, and the list of a lone peer about 205 besides its name.
	maxPingSize = 190
)

var errBusy = errors.New("too many peers are exchanging member lists with this one")

// stream is a connection whose deadline moves with the bytes that it carries. memberlist uses it from one goroutine.
type stream struct {
	net.Conn
	deadline time.Time
	extra    time.Duration
}

func (s *stream) SetDeadline(deadline time.Time) error {
	s.deadline = deadline
	if deadline.IsZero() {
		return s.Conn.SetDeadline(deadline)
	}
	return s.Conn.SetDeadline(deadline.Add(s.extra))
}

func (s *stream) allowFor(size int) {
	s.extra = min(maxExtraTime, s.extra+time.Duration(size)*timePerByte)
	_ = s.SetDeadline(s.deadline) // it fails only on a closed connection, and then so does the next read or write
}

func (s *stream) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	s.allowFor(n)
	return n, err
}

func (s *stream) Write(p []byte) (int, error) {
	s.allowFor(len(p))
	return s.Conn.Write(p)
}

// admission bounds the exchanges that other peers start. memberlist has a limit of its own, but reads the whole message first.
type admission struct {
	// pingSize is the size up to which a message is taken for a ping. A ping must not wait, or a busy peer would look dead.
	pingSize int
	running  chan struct{}
	waiting  atomic.Int32
}

func newAdmission(name string) *admission {
	return &admission{pingSize: maxPingSize + len(name), running: make(chan struct{}, exchangesAtOnce)}
}

func (a *admission) enter(ctx context.Context) error {
	defer a.waiting.Add(-1)
	if a.waiting.Add(1) > maxWaiting {
		return errBusy
	}
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	select {
	case a.running <- struct{}{}:
		return nil
	case <-ctx.Done():
		return errBusy
	}
}

func (a *admission) leave() { <-a.running }

// wrap returns a connection that waits for its turn in its first Read. One that sends nothing takes no turn.
func (a *admission) wrap(ctx context.Context, conn net.Conn) net.Conn {
	in := &inboundStream{Conn: conn, reader: bufio.NewReaderSize(conn, streamHeaderSize)}
	in.admit = sync.OnceValue(func() error {
		header, err := in.reader.Peek(streamHeaderSize)
		if err != nil || int64(binary.BigEndian.Uint32(header[1:])) <= int64(a.pingSize) {
			return err
		}
		if err := a.enter(ctx); err != nil {
			return err
		}
		in.leave = sync.OnceFunc(a.leave)
		return nil
	})
	return in
}

type inboundStream struct {
	net.Conn
	reader *bufio.Reader
	admit  func() error
	leave  func() // nil unless the stream has had a turn
}

func (s *inboundStream) Read(p []byte) (int, error) {
	if err := s.admit(); err != nil {
		return 0, err
	}
	return s.reader.Read(p)
}

func (s *inboundStream) Close() error {
	if s.leave != nil {
		s.leave()
	}
	return s.Conn.Close()
}
