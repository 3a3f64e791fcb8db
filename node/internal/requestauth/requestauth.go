// Package requestauth authenticates requests to the status port with the mesh secret.
//
// Reading needs a token derived from the secret. A request that changes state is encrypted under
// another derived key, and bound to its route and to a nonce that the peer issued. That proves
// the secret, hides a credential in the request from the network, and prevents replay without relying on clocks.
package requestauth

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/subtle"
	"encoding/hex"
	"errors"

	"github.com/kuik-mesh/kuik-mesh/p2p/secret"
)

const (
	// NoncePath is where a client gets the nonce for one encrypted request.
	NoncePath = "/v1/nonce"
	// NonceHeader carries that nonce back.
	NonceHeader = "Kuik-Nonce"

	tokenUse      = "status token v1"
	encryptionUse = "status change v1"
)

// ErrOtherSecret means that a request or a stream could not be decrypted.
var ErrOtherSecret = errors.New("it was not encrypted with this mesh's secret")

// Nonce is the response at NoncePath.
type Nonce struct {
	Nonce string `json:"nonce"`
}

// Token returns the read-only token.
func Token(ring secret.Ring) string { return hex.EncodeToString(ring.Keys(tokenUse)[0]) }

// Accepts reports whether token belongs to any secret of the ring.
func Accepts(ring secret.Ring, token string) bool {
	for _, key := range ring.Keys(tokenUse) {
		if subtle.ConstantTimeCompare([]byte(hex.EncodeToString(key)), []byte(token)) == 1 {
			return true
		}
	}
	return false
}

// Encrypt encrypts the body of a request.
func Encrypt(ring secret.Ring, path, nonce string, body []byte) []byte {
	return newAEAD(ring.Keys(encryptionUse)[0]).Seal(nil, nil, body, []byte(path+"\n"+nonce))
}

// Decrypt returns the body of an encrypted request.
func Decrypt(ring secret.Ring, path, nonce string, encrypted []byte) ([]byte, error) {
	for _, key := range ring.Keys(encryptionUse) {
		if body, err := newAEAD(key).Open(nil, nil, encrypted, []byte(path+"\n"+nonce)); err == nil {
			return body, nil
		}
	}
	return nil, ErrOtherSecret
}

func newAEAD(key []byte) cipher.AEAD {
	// Neither call fails for a 32-byte key.
	block, _ := aes.NewCipher(key)
	aead, _ := cipher.NewGCMWithRandomNonce(block)
	return aead
}
