package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/libp2p/go-libp2p/core/crypto"
	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/sec"
	"github.com/libp2p/go-libp2p/p2p/muxer/yamux"
	"github.com/libp2p/go-libp2p/p2p/net/upgrader"
	libp2ptls "github.com/libp2p/go-libp2p/p2p/security/tls"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

const (
	// handshakeTimeout bounds the making of a connection, on either side.
	handshakeTimeout = 5 * time.Second
	// maxStreamsPerConnection is far above what one caller needs, since the first release takes a refused stream for silence.
	maxStreamsPerConnection = 1024
)

// security follows libp2p's TLS handshake with an exchange of proofs of the mesh secret.
// libp2p's own pre-shared key would allow only one secret at a time, and so no rotation.
type security struct {
	tls           sec.SecureTransport
	muxer         *yamux.Transport
	identity      *identity.Identity
	onOtherSecret func(address string)
}

func newSecurity(own *identity.Identity, onOtherSecret func(address string)) (*security, error) {
	key, err := crypto.UnmarshalEd25519PrivateKey(own.Private)
	if err != nil {
		return nil, err
	}
	muxer := *yamux.DefaultTransport
	muxer.MaxIncomingStreams = maxStreamsPerConnection
	encryption, err := libp2ptls.New(SecurityProtocol, key, []upgrader.StreamMuxer{{ID: yamux.ID, Muxer: &muxer}})
	if err != nil {
		return nil, err
	}
	return &security{tls: encryption, muxer: &muxer, identity: own, onOtherSecret: onOtherSecret}, nil
}

// upgrade makes a connection of a socket on which SecurityProtocol has been agreed. dialled is empty for an inbound socket.
// The caller closes the socket after an error, and when ctx ends.
func (s *security) upgrade(ctx context.Context, socket net.Conn, dialled peer.ID) (*connection, error) {
	inbound := dialled == ""
	secure := s.tls.SecureOutbound
	if inbound {
		secure = s.tls.SecureInbound
	}
	secured, err := secure(ctx, socket, dialled)
	if err != nil {
		return nil, err
	}
	c := &connection{peer: secured.RemotePeer(), inbound: inbound, proof: make([]byte, identity.ProofSize)}
	if err := s.exchangeProofs(secured, c); err != nil {
		if errors.Is(err, identity.ErrOtherSecret) {
			s.onOtherSecret(socket.RemoteAddr().String())
		}
		return nil, err
	}
	if secured.ConnState().StreamMultiplexer != yamux.ID {
		return nil, fmt.Errorf("the other side did not offer %s in its TLS handshake", yamux.ID)
	}
	c.session, err = s.muxer.NewConn(secured, inbound, nil)
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (s *security) exchangeProofs(secured sec.SecureConn, c *connection) (err error) {
	if _, err := secured.Write(s.identity.Proof()); err != nil {
		return err
	}
	if _, err := io.ReadFull(secured, c.proof); err != nil {
		return err
	}
	c.public, err = secured.RemotePublicKey().Raw()
	if err != nil {
		return err
	}
	if !s.identity.Accepts(c.public, c.proof) {
		return identity.ErrOtherSecret
	}
	return nil
}

// CloseUnverified closes the connections whose proofs the identity no longer accepts, after a change of secret.
// The calls on them are retried on new connections.
func (e *Endpoint) CloseUnverified() {
	e.connections.closeIf(func(c *connection) bool { return !e.cfg.Identity.Accepts(c.public, c.proof) })
}
