//go:build e2e

package membertest

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"encoding/binary"
	"hash/crc32"

	"github.com/hashicorp/go-msgpack/v2/codec"
	"github.com/hashicorp/memberlist"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// This file has the part of memberlist's wire format that is needed to speak for another member. memberlist does not export it.

type messageType byte

const (
	pingType         messageType = 0
	indirectPingType messageType = 1
	ackType          messageType = 2
	suspectType      messageType = 3
	aliveType        messageType = 4
	deadType         messageType = 5
	pushPullType     messageType = 6
	compoundType     messageType = 7
	encryptedType    messageType = 10
	nackType         messageType = 11
	checksumType     messageType = 12

	encryptionVersion = 1
)

// message has the fields of all the messages above. memberlist encodes fields by name, and ignores those that it does not expect.
type message struct {
	SeqNo       uint32                   `codec:",omitempty"`
	Incarnation uint32                   `codec:",omitempty"`
	Node        string                   `codec:",omitempty"`
	From        string                   `codec:",omitempty"`
	Name        string                   `codec:",omitempty"`
	Addr        []byte                   `codec:",omitempty"`
	Port        uint16                   `codec:",omitempty"`
	Meta        []byte                   `codec:",omitempty"`
	Vsn         []uint8                  `codec:",omitempty"`
	SourceAddr  []byte                   `codec:",omitempty"`
	SourcePort  uint16                   `codec:",omitempty"`
	SourceNode  string                   `codec:",omitempty"`
	State       memberlist.NodeStateType `codec:",omitempty"`
	Nodes       int                      `codec:",omitempty"`
	Join        bool                     `codec:",omitempty"`
}

// wire encodes and encrypts gossip.
type wire struct {
	aead   cipher.AEAD
	handle *codec.MsgpackHandle
}

func newWire(ring secret.Ring) (wire, error) {
	block, err := aes.NewCipher(ring.Keys("gossip v1")[0])
	if err != nil {
		return wire{}, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return wire{aead: aead, handle: &codec.MsgpackHandle{}}, err
}

func (w wire) encode(kind messageType, parts ...message) []byte {
	buffer := bytes.NewBuffer([]byte{byte(kind)})
	encoder := codec.NewEncoder(buffer, w.handle)
	for _, part := range parts {
		encoder.MustEncode(part)
	}
	return buffer.Bytes()
}

func (w wire) decode(encoded []byte) (m message, err error) {
	return m, codec.NewDecoderBytes(encoded[1:], w.handle).Decode(&m)
}

// packet returns the datagram that carries one encoded message.
func (w wire) packet(encoded []byte) []byte {
	plain := binary.BigEndian.AppendUint32([]byte{byte(checksumType)}, crc32.ChecksumIEEE(encoded))
	return w.aead.Seal([]byte{encryptionVersion}, nil, append(plain, encoded...), nil)
}

// stream returns what is written to a TCP connection for one encoded message.
func (w wire) stream(encoded []byte) []byte {
	header := binary.BigEndian.AppendUint32([]byte{byte(encryptedType)}, uint32(1+len(encoded)+w.aead.Overhead()))
	return w.aead.Seal(append(bytes.Clone(header), encryptionVersion), nil, encoded, header)
}

// isList reports whether what was read from a TCP connection is a member list.
func (w wire) isList(stream []byte) bool {
	const headerSize = 5
	if len(stream) <= headerSize {
		return false
	}
	plain, err := w.aead.Open(nil, nil, stream[headerSize+1:], stream[:headerSize])
	return err == nil && messageType(plain[0]) == pushPullType
}

// messagesIn returns the encoded messages of a datagram, or none if it is unreadable.
func (w wire) messagesIn(packet []byte) [][]byte {
	if len(packet) == 0 {
		return nil
	}
	plain, err := w.aead.Open(nil, nil, packet[1:], nil)
	if err != nil {
		return nil
	}
	return unwrap(plain)
}

// unwrap trusts the lengths that it reads, because the datagram was authenticated.
func unwrap(encoded []byte) [][]byte {
	switch messageType(encoded[0]) {
	case checksumType:
		return unwrap(encoded[1+crc32.Size:])
	case compoundType:
		var all [][]byte
		count := int(encoded[1])
		rest := encoded[2+2*count:]
		for i := range count {
			length := binary.BigEndian.Uint16(encoded[2+2*i:])
			all = append(all, unwrap(rest[:length])...)
			rest = rest[length:]
		}
		return all
	default:
		return [][]byte{encoded}
	}
}
