package dht

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	pb "github.com/libp2p/go-libp2p-kad-dht/pb"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-msgio"
	"github.com/multiformats/go-multihash"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/rpc"
)

const (
	// kademliaProtocol is part of the peer protocol. Its messages are those of libp2p's DHT.
	kademliaProtocol = "/kuik-mesh/kad/1.0.0"
	// bucketSize is how many closer peers the first release expects in a response.
	bucketSize     = 8
	maxMessageSize = 1 << 20
	requestTimeout = 3 * time.Second
)

func readMessage(stream io.Reader) (*pb.Message, error) {
	data, err := msgio.NewVarintReaderSize(stream, maxMessageSize).ReadMsg()
	if err != nil {
		return nil, err
	}
	message := &pb.Message{}
	return message, pb.Unmarshal(data, message)
}

func writeMessage(stream io.Writer, message *pb.Message) error {
	var whole bytes.Buffer // one write makes one packet
	if _, err := protodelim.MarshalTo(&whole, message); err != nil {
		return err
	}
	_, err := whole.WriteTo(stream)
	return err
}

func describe(target rpc.Target) *pb.Message_Peer {
	return &pb.Message_Peer{Id: []byte(target.ID), Addrs: [][]byte{target.Multiaddr().Bytes()}}
}

// serve answers one request. The first release walks towards a key, so every response names the closest members of all.
func (d *DHT) serve(from peer.ID, stream rpc.Stream) error {
	request, err := readMessage(stream)
	if err != nil {
		return err
	}
	if name, known := pb.Message_MessageType_name[int32(request.GetType())]; known {
		d.cfg.OnRequest("dht." + name)
	}
	key := pointOf(request.GetKey())
	response := &pb.Message{Type: request.GetType()}
	switch request.GetType() {
	case pb.Message_ADD_PROVIDER:
		d.providers.add(key, from)
		return nil
	case pb.Message_GET_PROVIDERS:
		for _, id := range d.providers.get(key) {
			response.ProviderPeers = append(response.ProviderPeers, &pb.Message_Peer{Id: []byte(id)})
		}
	case pb.Message_FIND_NODE, pb.Message_PING:
	default:
		return fmt.Errorf("the DHT does not serve %s", request.GetType())
	}
	for _, m := range d.table().closest(key, bucketSize+2) {
		if !m.Self && m.ID != from && len(response.GetCloserPeers()) < bucketSize {
			response.CloserPeers = append(response.CloserPeers, describe(m.Target))
		}
	}
	return writeMessage(stream, response)
}

// getProviders asks one member, which may be this peer.
func (d *DHT) getProviders(ctx context.Context, owner Member, key multihash.Multihash) (ids []peer.ID, err error) {
	if owner.Self {
		return d.providers.get(pointOf(key)), nil
	}
	var response *pb.Message
	err = d.cfg.Endpoint.Exchange(ctx, owner.Target, kademliaProtocol, requestTimeout, func(stream rpc.Stream) (err error) {
		if err := writeMessage(stream, &pb.Message{Type: pb.Message_GET_PROVIDERS, Key: key}); err != nil {
			return err
		}
		response, err = readMessage(stream)
		return err
	})
	for _, p := range response.GetProviderPeers() {
		ids = append(ids, peer.ID(p.GetId()))
	}
	return ids, err
}

// addProvider tells one member, which may be this peer, that this peer has key.
func (d *DHT) addProvider(ctx context.Context, owner Member, key multihash.Multihash) error {
	self := d.cfg.Endpoint.Self()
	if owner.Self {
		d.providers.add(pointOf(key), self.ID)
		return nil
	}
	request := &pb.Message{Type: pb.Message_ADD_PROVIDER, Key: key, ProviderPeers: []*pb.Message_Peer{describe(self)}}
	return d.cfg.Endpoint.Exchange(ctx, owner.Target, kademliaProtocol, requestTimeout, func(stream rpc.Stream) error {
		if err := errors.Join(writeMessage(stream, request), stream.CloseWrite()); err != nil {
			return err
		}
		// There is no response. The owner closes the stream once it has stored the announcement.
		_, err := io.Copy(io.Discard, stream)
		return err
	})
}
