package netlab

import (
	"bytes"
	"fmt"
	"os"
	"sync"
	"time"
)

const (
	maxFrameSize = 2048
	// maxDelayedFrames holds 100 ms of a link with 500 Mbit/s.
	maxDelayedFrames = 4096
)

// Delay holds back each frame on its way to a host, until stop cuts the host off. The frames pass through this process,
// since many kernels lack netem, so it suits only slow links. It cannot be combined with Split or Zone.
func (n *Network) Delay(h *Host, delay time.Duration) (stop func(), err error) {
	var inner, outer *os.File
	var relays sync.WaitGroup
	stop = func() {
		inner.Close()
		outer.Close()
		relays.Wait()
	}
	err = n.hub.Do(func() (err error) {
		inner, err = openTap(h.port + "-inner")
		if err == nil {
			outer, err = openTap(h.port + "-outer")
		}
		return err
	})
	if err != nil {
		stop()
		return nil, fmt.Errorf("making a TAP device: %w", err)
	}
	relays.Go(func() { relayFrames(inner, outer) })
	relays.Go(func() { delayFrames(outer, inner, delay) })
	for _, command := range []string{
		"ip link add name %s-bridge up type bridge",
		"ip link set dev %[1]s-inner master %[1]s-bridge up",
		"ip link set dev %s-outer master main up",
		"ip link set dev %[1]s master %[1]s-bridge",
	} {
		if _, err := n.hub.run(command, h.port); err != nil {
			stop()
			return nil, err
		}
	}
	return stop, nil
}

// relayFrames ends when from is closed. A frame that cannot be written is lost, as on any link.
func relayFrames(from, to *os.File) {
	buffer := make([]byte, maxFrameSize)
	for {
		size, err := from.Read(buffer)
		if err != nil {
			return
		}
		_, _ = to.Write(buffer[:size])
	}
}

// delayFrames is relayFrames with a delay.
func delayFrames(from, to *os.File, delay time.Duration) {
	type frame struct {
		data []byte
		due  time.Time
	}
	queue := make(chan frame, maxDelayedFrames)
	var writer sync.WaitGroup
	defer writer.Wait()
	defer close(queue)
	writer.Go(func() {
		for next := range queue {
			time.Sleep(time.Until(next.due))
			_, _ = to.Write(next.data)
		}
	})
	buffer := make([]byte, maxFrameSize)
	for {
		size, err := from.Read(buffer)
		if err != nil {
			return
		}
		queue <- frame{bytes.Clone(buffer[:size]), time.Now().Add(delay)}
	}
}
