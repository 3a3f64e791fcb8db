package handover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"
)

// message is one packet on the handover socket. The two processes may be of any releases,
// so fields and kinds may be added but never changed or removed.
type message struct {
	Kind kind `json:"kind"`
	// Ports has the port key of each listener that is attached to an offer, in order.
	Ports []string `json:"ports,omitempty"`
}

type kind string

const (
	// kindTake asks for the listeners. kindOffer carries them, once the data directory is released.
	kindTake  kind = "take"
	kindOffer kind = "offer"
	// kindServing says that the new process has opened the data directory.
	kindServing kind = "serving"
	// kindWait registers the sender as a standby, which takes over if the receiver exits.
	kindWait kind = "wait"

	// A packet socket keeps each message and its descriptors together.
	network        = "unixpacket"
	maxMessageSize = 4096
	maxListeners   = 16
	sendTimeout    = 5 * time.Second
)

func dial(ctx context.Context, path string, as kind) (*net.UnixConn, error) {
	conn, err := (&net.Dialer{Timeout: sendTimeout}).DialContext(ctx, network, path)
	if err != nil {
		return nil, err
	}
	if err := send(conn.(*net.UnixConn), as, nil); err != nil {
		conn.Close()
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}

func send(conn *net.UnixConn, what kind, gates []*gate) error {
	m := message{Kind: what}
	var descriptors []int
	for _, g := range gates {
		// Use the raw descriptor, because File would put the socket in blocking mode for both processes.
		raw, err := g.SyscallConn()
		if err == nil {
			err = raw.Control(func(fd uintptr) { descriptors = append(descriptors, int(fd)) })
		}
		if err != nil {
			return err
		}
		m.Ports = append(m.Ports, g.key)
	}
	var rights []byte
	if len(descriptors) > 0 {
		rights = syscall.UnixRights(descriptors...)
	}
	text, _ := json.Marshal(m) // strings always encode
	_ = conn.SetWriteDeadline(time.Now().Add(sendTimeout))
	_, _, err := conn.WriteMsgUnix(text, rights, nil)
	return err
}

// receive waits for one message, without limit if timeout is 0. If ctx ends, it closes conn.
func receive(ctx context.Context, conn *net.UnixConn, timeout time.Duration) (kind, []*gate, error) {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	var deadline time.Time
	if timeout > 0 {
		deadline = time.Now().Add(timeout)
	}
	_ = conn.SetReadDeadline(deadline)
	text := make([]byte, maxMessageSize)
	control := make([]byte, syscall.CmsgSpace(4*maxListeners))
	n, controlSize, _, _, err := conn.ReadMsgUnix(text, control)
	if err != nil {
		return "", nil, err
	}
	if n == 0 {
		return "", nil, io.EOF
	}
	var m message
	files := receivedFiles(control[:controlSize])
	defer func() {
		for _, file := range files {
			file.Close()
		}
	}()
	if err := json.Unmarshal(text[:n], &m); err != nil || len(files) != len(m.Ports) {
		return "", nil, errors.New("the other process sent an unreadable message")
	}
	var gates []*gate
	for i, file := range files {
		listener, err := net.FileListener(file)
		tcp, ok := listener.(*net.TCPListener)
		if !ok {
			closeAll(gates)
			return "", nil, errors.Join(fmt.Errorf("what the other process sent for %s is not a TCP listener", m.Ports[i]), err)
		}
		gates = append(gates, newGate(m.Ports[i], tcp))
	}
	return m.Kind, gates, nil
}

func receivedFiles(control []byte) []*os.File {
	var files []*os.File
	messages, _ := syscall.ParseSocketControlMessage(control) // the caller checks the count
	for i := range messages {
		descriptors, _ := syscall.ParseUnixRights(&messages[i])
		for _, fd := range descriptors {
			files = append(files, os.NewFile(uintptr(fd), "listener"))
		}
	}
	return files
}

func closeAll(gates []*gate) {
	for _, g := range gates {
		g.Close()
	}
}
