// Package netlab makes hosts in network namespaces, joined by a bridge, with
// links that can be shaped and cut. Nothing in it has a route out, and it all
// vanishes with the process that made it. Only Local works without root.
package netlab

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"
)

// Host is a place to run programs and open sockets.
type Host struct {
	// Address is where other hosts reach this one.
	Address   string
	namespace *os.File // nil for the machine itself
	port      string   // its link's end at the bridge
}

// Local is the machine's own loopback.
func Local() *Host { return &Host{Address: "127.0.0.1"} }

// Do runs work on the host: the sockets that it opens and the programs that it
// starts belong there. Goroutines that it starts do not.
func (h *Host) Do(work func() error) error {
	if h.namespace == nil {
		return work()
	}
	return InNamespace(h.namespace, work)
}

// DialContext connects from the host to an IP address and port.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = (&net.Dialer{Timeout: 10 * time.Second}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Listen opens a free port at the host's address.
func (h *Host) Listen() (listener net.Listener, err error) {
	err = h.Do(func() error {
		listener, err = net.Listen("tcp", net.JoinHostPort(h.Address, "0"))
		return err
	})
	return listener, err
}

// Expose makes a port on the host's loopback reachable from the machine's, whatever
// happens to the host's link, until stop is called.
func (h *Host) Expose(address string) (exposed string, stop func(), err error) {
	if h.namespace == nil {
		return address, func() {}, nil
	}
	listener, err := Local().Listen()
	if err != nil {
		return "", nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var relays sync.WaitGroup
	relays.Go(func() {
		for {
			outer, err := listener.Accept()
			if err != nil {
				return
			}
			relays.Go(func() { h.relay(ctx, outer, address) })
		}
	})
	return listener.Addr().String(), func() { cancel(); listener.Close(); relays.Wait() }, nil
}

func (h *Host) relay(ctx context.Context, outer net.Conn, address string) {
	defer outer.Close()
	inner, err := h.DialContext(ctx, "tcp", address)
	if err != nil {
		return
	}
	hangUp := func() { inner.Close(); outer.Close() }
	defer context.AfterFunc(ctx, hangUp)()
	var request sync.WaitGroup
	request.Go(func() { _, _ = io.Copy(inner, outer); hangUp() })
	_, _ = io.Copy(outer, inner)
	hangUp()
	request.Wait()
}

// run runs a command of iproute2, whose words have no spaces in them.
func (h *Host) run(format string, args ...any) (output []byte, err error) {
	line := fmt.Sprintf(format, args...)
	words := strings.Fields(line)
	err = h.Do(func() error {
		output, err = exec.Command(words[0], words[1:]...).CombinedOutput()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", line, err, output)
	}
	return output, nil
}

// Block makes a TCP port of the host time out for others, as a firewall does.
func (h *Host) Block(port int) error {
	_, err := h.Ignore(Filter{Port: port})
	return err
}
