package rpc

import (
	"io"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/p2p/protocol/identify/pb"
	"google.golang.org/protobuf/encoding/protodelim"
)

const identifyProtocol = "/ipfs/id/1.0.0"

// identify tells the first release, which asks on every connection, where this peer listens and
// that it serves the DHT. This release has both from the member list, and does not ask.
func (e *Endpoint) identify(_ peer.ID, stream Stream) error {
	about := &pb.Identify{ListenAddrs: [][]byte{e.Self().Multiaddr().Bytes()}, Protocols: e.Protocols()}
	if _, err := protodelim.MarshalTo(stream, about); err != nil {
		return err
	}
	return io.EOF
}
