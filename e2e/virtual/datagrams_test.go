//go:build e2e && !race

package virtual

import (
	"context"
	"net"
	"sync/atomic"

	"github.com/kuik-mesh/kuik-mesh/internal/network/memnet"
)

// callMarker is the first byte of the datagrams that carry calls, which share a port with gossip.
const callMarker = 0xd1

// countingHost counts the bytes of those datagrams.
type countingHost struct {
	*memnet.Host
	bytes *atomic.Int64
}

func (h countingHost) ListenPacket(ctx context.Context, protocol, address string) (net.PacketConn, error) {
	socket, err := h.Host.ListenPacket(ctx, protocol, address)
	return countingSocket{socket, h.bytes}, err
}

type countingSocket struct {
	net.PacketConn
	bytes *atomic.Int64
}

func (s countingSocket) ReadFrom(buffer []byte) (int, net.Addr, error) {
	n, from, err := s.PacketConn.ReadFrom(buffer)
	s.count(buffer[:n])
	return n, from, err
}

func (s countingSocket) WriteTo(packet []byte, to net.Addr) (int, error) {
	s.count(packet)
	return s.PacketConn.WriteTo(packet, to)
}

func (s countingSocket) count(packet []byte) {
	if len(packet) > 0 && packet[0] == callMarker {
		s.bytes.Add(int64(len(packet)))
	}
}
