// Package identity holds a peer's key and its proof of the mesh secret, verifies the proofs of other peers, and seals datagrams.
//
// A proof is a MAC of the peer's public key under the secret. It is of no use to anybody
// without the private key, because TLS makes each side show that it has that key.
package identity

import (
	"crypto/cipher"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"errors"
	"math/big"
	"slices"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-libp2p/core/crypto"
	"github.com/libp2p/go-libp2p/core/peer"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

// ProofSize is the length of a proof in bytes.
const ProofSize = sha256.Size

const proofUse = "peer proof v1"

// ErrOtherSecret means that the other side's proof was made with none of this peer's secrets.
var ErrOtherSecret = errors.New("the other side does not have this mesh's secret; give every peer the same --secret-file")

// Identity is safe for concurrent use.
type Identity struct {
	Private ed25519.PrivateKey
	Public  ed25519.PublicKey
	current atomic.Pointer[credentials]
}

// credentials are all that changes with the secret.
type credentials struct {
	ring        secret.Ring
	keys        [][]byte
	proof       []byte
	certificate tls.Certificate
	sealers     []cipher.AEAD
}

// New returns the identity of the peer with this key.
func New(private ed25519.PrivateKey, ring secret.Ring) (*Identity, error) {
	id := &Identity{Private: private, Public: ed25519.PublicKey(private[ed25519.SeedSize:])}
	return id, id.SetRing(ring)
}

// PeerID is libp2p's name for a public key. It is empty if the key has the wrong length.
func PeerID(public ed25519.PublicKey) peer.ID {
	key, err := crypto.UnmarshalEd25519PublicKey(public)
	if err != nil {
		return ""
	}
	id, _ := peer.IDFromPublicKey(key) // an Ed25519 key always encodes
	return id
}

func proofOf(key []byte, public ed25519.PublicKey) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(public)
	return mac.Sum(nil)
}

// SetRing changes the secret for the handshakes that follow.
func (id *Identity) SetRing(ring secret.Ring) error {
	c := &credentials{ring: ring, keys: ring.Keys(proofUse)}
	c.proof = proofOf(c.keys[0], id.Public)
	// The certificate only carries the key and the proof. Nobody checks its dates, so the peers' clocks do not matter.
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: hex.EncodeToString(c.proof)},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, id.Public, id.Private)
	if err != nil {
		return err
	}
	c.certificate = tls.Certificate{Certificate: [][]byte{der}, PrivateKey: id.Private}
	c.sealers, err = sealersOf(ring)
	if err != nil {
		return err
	}
	id.current.Store(c)
	return nil
}

// Ring returns the current secret.
func (id *Identity) Ring() secret.Ring { return id.current.Load().ring }

// Proof returns this peer's proof, which is made with the first secret of the ring.
func (id *Identity) Proof() []byte { return id.current.Load().proof }

// Accepts reports whether proof was made for that public key with any secret of the ring.
func (id *Identity) Accepts(public ed25519.PublicKey, proof []byte) bool {
	return slices.ContainsFunc(id.current.Load().keys, func(key []byte) bool { return hmac.Equal(proofOf(key, public), proof) })
}

// Verify checks the proof in the certificate of a connection's other end, and returns that end's key.
func (id *Identity) Verify(state tls.ConnectionState) (ed25519.PublicKey, error) {
	if len(state.PeerCertificates) == 0 {
		return nil, ErrOtherSecret
	}
	certificate := state.PeerCertificates[0]
	public, ok := certificate.PublicKey.(ed25519.PublicKey)
	proof, err := hex.DecodeString(certificate.Subject.CommonName)
	if !ok || err != nil || !id.Accepts(public, proof) {
		return nil, ErrOtherSecret
	}
	return public, nil
}

// TLS configures either end of a mutual TLS connection. The other end must have a valid proof, and a key for which expected is true.
func (id *Identity) TLS(expected func(ed25519.PublicKey) bool) *tls.Config {
	own := func() (*tls.Certificate, error) { return &id.current.Load().certificate, nil }
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		ClientAuth:                  tls.RequireAnyClientCert,
		InsecureSkipVerify:          true, //nolint:gosec // there is no CA; VerifyConnection decides
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
		GetCertificate:              func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return own() },
		GetClientCertificate:        func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own() },
		VerifyConnection: func(state tls.ConnectionState) error {
			public, err := id.Verify(state)
			if err == nil && !expected(public) {
				return errors.New("another peer now has this address")
			}
			return err
		},
	}
}
