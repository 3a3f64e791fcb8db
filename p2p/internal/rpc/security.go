package rpc

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/libp2p/go-libp2p/core/peer"
	"github.com/libp2p/go-libp2p/core/protocol"
	"github.com/libp2p/go-libp2p/core/sec"

	"github.com/kuik-mesh/kuik-mesh/p2p/internal/identity"
)

// security follows libp2p's TLS handshake with an exchange of proofs of the mesh secret.
// libp2p's own pre-shared key would allow only one secret at a time, and so no rotation.
type security struct {
	tls           sec.SecureTransport
	identity      *identity.Identity
	onOtherSecret func(address string)

	mu   sync.Mutex
	open map[*verifiedConn]bool
}

func (s *security) ID() protocol.ID { return s.tls.ID() }

func (s *security) SecureInbound(ctx context.Context, raw net.Conn, id peer.ID) (sec.SecureConn, error) {
	return s.verify(s.tls.SecureInbound(ctx, raw, id))
}

func (s *security) SecureOutbound(ctx context.Context, raw net.Conn, id peer.ID) (sec.SecureConn, error) {
	return s.verify(s.tls.SecureOutbound(ctx, raw, id))
}

// verify takes the result of a TLS handshake, and closes the connection unless the other side has a valid proof.
func (s *security) verify(conn sec.SecureConn, err error) (sec.SecureConn, error) {
	if err != nil {
		return nil, err
	}
	verified := &verifiedConn{SecureConn: conn, security: s, proof: make([]byte, identity.ProofSize)}
	if err := verified.exchangeProofs(); err != nil {
		if errors.Is(err, identity.ErrOtherSecret) {
			s.onOtherSecret(conn.RemoteAddr().String())
		}
		_ = conn.Close()
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open[verified] = true
	return verified, nil
}

// verifiedConn keeps the other side's key and proof, so that it can be closed when that secret is retired.
type verifiedConn struct {
	sec.SecureConn
	security      *security
	public, proof []byte
}

func (c *verifiedConn) exchangeProofs() (err error) {
	if err := c.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return err
	}
	if _, err := c.Write(c.security.identity.Proof()); err != nil {
		return err
	}
	if _, err := io.ReadFull(c, c.proof); err != nil {
		return err
	}
	c.public, err = c.RemotePublicKey().Raw()
	if err != nil {
		return err
	}
	if !c.security.identity.Accepts(c.public, c.proof) {
		return identity.ErrOtherSecret
	}
	return c.SetDeadline(time.Time{})
}

func (c *verifiedConn) Close() error {
	c.security.mu.Lock()
	delete(c.security.open, c)
	c.security.mu.Unlock()
	return c.SecureConn.Close()
}

// CloseUnverified closes the connections whose proofs the identity no longer accepts, after a change of secret.
func (e *Endpoint) CloseUnverified() {
	s := e.security
	s.mu.Lock()
	open := slices.Collect(maps.Keys(s.open))
	s.mu.Unlock()
	for _, conn := range open {
		if !s.identity.Accepts(conn.public, conn.proof) {
			_ = conn.Close() // calls on it are retried on a new connection
		}
	}
}
