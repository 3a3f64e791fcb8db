//go:build e2e

package membertest

import (
	"net"
	"net/netip"

	"github.com/libp2p/go-libp2p/core/peer"
)

// datagramLink carries a member's datagrams to the real peer, over the socket that all members share.
type datagramLink struct{ mesh *Mesh }

func (l datagramLink) AddressOf(id peer.ID) (netip.AddrPort, bool) {
	return l.mesh.cfg.PeerAddress, id == l.mesh.peer().ID
}

func (l datagramLink) Send(packet []byte, to netip.AddrPort) {
	_, _ = l.mesh.gossip.socket.WriteTo(packet, net.UDPAddrFromAddrPort(to)) // the caller allows for lost packets
}

// receiveDatagram does nothing for a nil or dead member.
func (p *Member) receiveDatagram(packet []byte) {
	if h, err := p.openHost(); err == nil {
		h.endpoint.ReceiveDatagram(packet, p.mesh.cfg.PeerAddress)
	}
}
