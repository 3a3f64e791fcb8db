package link

import (
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"k8s.io/client-go/util/keyutil"
)

// Identity is the key of a hub or of a member.
type Identity struct {
	key         ed25519.PrivateKey
	certificate tls.Certificate
}

// NewKey returns a private key as PEM.
func NewKey() []byte {
	_, key, _ := ed25519.GenerateKey(nil) // neither call can fail
	der, _ := x509.MarshalPKCS8PrivateKey(key)
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})
}

// NewIdentity reads a key that NewKey made, and makes a self-signed certificate for it with the given name.
func NewIdentity(text []byte, name string) (*Identity, error) {
	parsed, err := keyutil.ParsePrivateKeyPEM(text)
	key, isEd25519 := parsed.(ed25519.PrivateKey)
	if err != nil || !isEd25519 {
		return nil, errors.New("it is not an Ed25519 private key in PEM")
	}
	// Neither side checks the dates, so their clocks need not agree.
	never := time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotBefore: time.Unix(0, 0), NotAfter: never}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &Identity{key, tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}}, err
}

func fingerprint(certificate *x509.Certificate) string {
	sum := sha256.Sum256(certificate.RawSubjectPublicKeyInfo)
	return hex.EncodeToString(sum[:])
}

// Fingerprint is the SHA-256 of the public key.
func (i *Identity) Fingerprint() string { return fingerprint(i.certificate.Leaf) }

// ServerTLS accepts any client that has the private key of its certificate. The server must authorize each request by its Caller.
func (i *Identity) ServerTLS() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{i.certificate},
		ClientAuth: tls.RequireAnyClientCert, SessionTicketsDisabled: true,
	}
}

func (i *Identity) clientTLS(hub string) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{i.certificate},
		InsecureSkipVerify: true, // the key is checked in place of a chain and a name
		VerifyConnection: func(state tls.ConnectionState) error {
			if fingerprint(state.PeerCertificates[0]) != hub {
				return errors.New("what answers does not have the hub's key; " +
					"a load balancer must pass TLS through, and a hub with a new key needs a new token")
			}
			return nil
		},
	}
}

// Caller identifies a client. TLS has proved that it holds Key. Name is only what its certificate says.
type Caller struct{ Name, Key string }

// CallerOf returns the client of a connection that ServerTLS has accepted.
func CallerOf(state *tls.ConnectionState) Caller {
	leaf := state.PeerCertificates[0]
	return Caller{leaf.Subject.CommonName, fingerprint(leaf)}
}

// Token lets one cluster ask to join. The hub stores its expiry and its other terms under its ID.
type Token struct {
	ID string
	// Hub is the hub's fingerprint.
	Hub   string
	proof string
}

var tokenPattern = regexp.MustCompile(`^kuik1\.([0-9a-f]{16})\.([0-9a-f]{32})\.([0-9a-f]{64})$`)

// NewToken returns a token that is signed with this hub's key.
func (i *Identity) NewToken() Token {
	id := make([]byte, 8)
	_, _ = rand.Read(id) // it never fails
	return i.token(hex.EncodeToString(id))
}

func (i *Identity) token(id string) Token {
	mac := hmac.New(sha256.New, i.key.Seed())
	fmt.Fprint(mac, "kuik-mesh join token v1 ", id)
	return Token{ID: id, Hub: i.Fingerprint(), proof: hex.EncodeToString(mac.Sum(nil)[:16])}
}

// Issued reports whether this hub made the token. It checks the signature alone, so a forged token causes no call to the API server.
func (i *Identity) Issued(token Token) bool {
	return hmac.Equal([]byte(i.token(token.ID).Text()), []byte(token.Text()))
}

// Text is the token as its user sees it, which is a secret.
func (t Token) Text() string { return strings.Join([]string{"kuik1", t.ID, t.proof, t.Hub}, ".") }

// ParseToken reads the Text of a token. It ignores a byte order mark and surrounding white space.
func ParseToken(text string) (Token, error) {
	parts := tokenPattern.FindStringSubmatch(strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")))
	if parts == nil {
		return Token{}, errors.New("the join token is damaged or cut short; give the whole line that kuik-controller fleet token prints")
	}
	return Token{ID: parts[1], proof: parts[2], Hub: parts[3]}, nil
}
