package transfer

import (
	"bufio"
	"net"
)

// gatherSize fits one chunk of a blob with its TLS framing. A system call for
// each 16 KiB record would cost a third more CPU.
const gatherSize = 132 << 10

// gatheredReads is the connection beneath TLS on the receiving side. It reads many records with one system call.
type gatheredReads struct {
	net.Conn
	buffered *bufio.Reader
}

func (c gatheredReads) Read(p []byte) (int, error) { return c.buffered.Read(p) }

// gatheredWrites is the connection beneath TLS on the sending side. It can write many records with one system call.
type gatheredWrites struct {
	net.Conn

	// token is a lock, which keeps the alert that TLS sends on Close from racing with gather. It is a channel
	// because it is held while a write waits, and waiting for a mutex stops the clock of testing/synctest.
	token chan struct{}
	held  *bufio.Writer // nil except within gather
}

func (c *gatheredWrites) lock()   { c.token <- struct{}{} }
func (c *gatheredWrites) unlock() { <-c.token }

func (c *gatheredWrites) Write(p []byte) (int, error) {
	c.lock()
	defer c.unlock()
	if c.held != nil {
		return c.held.Write(p)
	}
	return c.Conn.Write(p)
}

// gather sends all that write produces in as few system calls as buffer allows.
func (c *gatheredWrites) gather(buffer *bufio.Writer, write func() error) error {
	c.lock()
	buffer.Reset(c.Conn)
	c.held = buffer
	c.unlock()
	err := write()
	c.lock()
	defer c.unlock()
	c.held = nil
	if err != nil {
		return err
	}
	return buffer.Flush()
}

type gatheringListener struct{ net.Listener }

func (l gatheringListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &gatheredWrites{Conn: conn, token: make(chan struct{}, 1)}, nil
}
