package datagram

import (
	"net/netip"
	"slices"

	"github.com/fxamacker/cbor/v2"
	"github.com/libp2p/go-libp2p/core/peer"
)

const (
	// marker is the first byte of every packet. No packet of memberlist, which shares the socket, starts with it.
	marker = 0xd1
	// With its headers, a part of partSize bytes fits the 1,280 bytes that every IPv6 link carries.
	partSize = 1120
	// maxParts is no more than TCP sends on a new connection before it has heard from the other side.
	maxParts = 8

	// MaxSize bounds a request and a response.
	MaxSize = maxParts * partSize
)

// kind says what a part is. The values are part of the peer protocol.
type kind uint8

const (
	kindRequest kind = iota
	kindResponse
	// kindPending answers a repeated request that is still being served.
	kindPending
	// kindBusy answers a request that there is no room to serve.
	kindBusy
	// kindNeedsConnection takes the place of a response of more than MaxSize, and answers a peer that is no member.
	kindNeedsConnection
)

// part is what one packet carries.
type part struct {
	From []byte `cbor:"1,keyasint"`
	ID   ID     `cbor:"2,keyasint"`
	Kind kind   `cbor:"3,keyasint,omitempty"`
	// The parts of a message are numbered from 0 to Last.
	Number uint8  `cbor:"4,keyasint,omitempty"`
	Last   uint8  `cbor:"5,keyasint,omitempty"`
	Data   []byte `cbor:"6,keyasint,omitempty"`
}

// remote is the other side of an exchange.
type remote struct {
	id      peer.ID
	address netip.AddrPort
}

// IsPacket tells this package's packets from gossip.
func IsPacket(packet []byte) bool { return len(packet) > 0 && packet[0] == marker }

// send sends a message, which may be empty, in as many parts as it needs.
func (e *Endpoint) send(to remote, id ID, kind kind, message []byte) {
	last := max(len(message)-1, 0) / partSize
	for number := range last + 1 {
		data := message[number*partSize : min((number+1)*partSize, len(message))]
		plain, _ := cbor.Marshal(part{ // plain fields always encode
			From: []byte(e.self), ID: id, Kind: kind, Number: uint8(number), Last: uint8(last), Data: data,
		})
		e.cfg.Link.Send(e.cfg.Identity.Seal([]byte{marker}, plain, to.id), to.address)
	}
}

func (e *Endpoint) open(packet []byte) (p part, ok bool) {
	if !IsPacket(packet) {
		return p, false
	}
	plain, err := e.cfg.Identity.Open(packet[1:], e.self)
	if err != nil || cbor.Unmarshal(plain, &p) != nil {
		return p, false
	}
	return p, p.Number <= p.Last && p.Last < maxParts && len(p.Data) <= partSize
}

// assembly collects the parts of a message, which may come in any order and more than once.
type assembly struct {
	data     [maxParts][]byte
	received uint16 // a bit for each part
}

// add returns the message once it has all its parts.
func (a *assembly) add(p part) (message []byte, whole bool) {
	a.data[p.Number] = p.Data
	a.received |= 1 << p.Number
	if a.received != 1<<(p.Last+1)-1 {
		return nil, false
	}
	message = slices.Concat(a.data[:]...)
	*a = assembly{}
	return message, true
}
